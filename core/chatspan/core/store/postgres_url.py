"""The parameters of a PostgreSQL URL, as libpq means them.

asyncpg knows only some, and sends the rest to the server as settings at login. The server refuses libpq's own
parameters there, and PgBouncer refuses nearly all settings.
"""

import os
import ssl
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from chatspan.sdk import SettingsError

_DEFAULT_CONNECT_SECONDS = 5
_FOR_ASYNCPG = {
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service", "target_session_attrs"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib", "options"),
}
# The store names its own connection, speaks UTF-8, and notices a silent server by itself. None of these protects it.
_WITHOUT_EFFECT = {
    *("application_name", "fallback_application_name", "client_encoding", "load_balance_hosts"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("sslcompression", "sslsni", "gssdelegation", "min_protocol_version", "max_protocol_version"),
}
_DEMANDS = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}
"""What asyncpg cannot enforce, with the values that demand nothing."""
_VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "gssencmode": "PGGSSENCMODE",
    "options": "PGOPTIONS",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
    "sslrootcert": "PGSSLROOTCERT",
}


@dataclass(frozen=True)
class Login:
    """How to connect with asyncpg."""

    url: str
    """With only the parameters that asyncpg understands."""
    connect_seconds: float | None
    settings: dict[str, str]
    """The server's settings that the URL names, such as `search_path`, to be set after the login."""
    instead_of_binding: bool
    """The URL demands channel binding, and the server's certificate is verified in its place."""


def login_of(url: str) -> Login:
    """Read the URL, and libpq's environment variables. Raises `SettingsError` for what cannot be honoured."""
    base, _, query = url.partition("?")
    params = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    try:
        params.update(parse_qsl(query, keep_blank_values=True, strict_parsing=True))
    except ValueError:  # Its message would quote the text, which may be part of a password.
        raise SettingsError("store: write the URL's parameters as ?name=value&name=value.") from None
    params = {name: value for name, value in params.items() if value and name not in _WITHOUT_EFFECT}

    for name, harmless in _DEMANDS.items():
        if name in params and params.pop(name) not in harmless:
            raise SettingsError(
                f"store: the PostgreSQL driver cannot enforce `{name}`. Take it out of the URL, or unset "
                f"{_VARIABLES[name]}, and use sslmode=verify-full to be sure of the server."
            )
    instead_of_binding = _rewrite_tls(params)
    connect_seconds = _connect_seconds(params.pop("connect_timeout", None))
    for_asyncpg = {name: value for name, value in params.items() if name in _FOR_ASYNCPG}
    settings = {name: value for name, value in params.items() if name not in _FOR_ASYNCPG}
    if "hostaddr" in settings:
        raise SettingsError("store: the PostgreSQL driver has no `hostaddr`. Write the address as the URL's host.")
    return Login(f"{base}?{urlencode(for_asyncpg)}", connect_seconds, settings, instead_of_binding)


def _rewrite_tls(params: dict[str, str]) -> bool:
    """Rewrite the TLS parameters for asyncpg, and say whether channel binding was demanded."""
    for old_name, on in (("ssl", "true"), ("requiressl", "1")):
        if params.get(old_name) == on:
            params.setdefault("sslmode", "require")
        elif params.get(old_name, "0") != "0":
            raise SettingsError(f"store: write `sslmode` in the URL, in place of `{old_name}`.")
        params.pop(old_name, None)

    binding = params.pop("channel_binding", "prefer")
    if binding not in ("disable", "prefer", "require"):
        raise SettingsError("store: `channel_binding` must be one of: disable, prefer, require.")
    if binding == "require":
        if params.get("sslmode") == "disable":
            raise SettingsError("store: channel_binding=require needs TLS, which sslmode=disable turns off.")
        # Channel binding keeps out a machine in the middle. asyncpg lacks it, and a verified certificate does the same.
        params["sslmode"] = "verify-full"
        if not os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
            params.setdefault("sslrootcert", "system")

    if params.get("sslrootcert") == "system":
        if params.setdefault("sslmode", "verify-full") != "verify-full":
            raise SettingsError("store: sslrootcert=system needs sslmode=verify-full.")
        params["sslrootcert"] = _system_roots()
    return binding == "require"


def _system_roots() -> str:
    import certifi

    return ssl.get_default_verify_paths().cafile or certifi.where()


def _connect_seconds(written: str | None) -> float | None:
    if written is None:
        return _DEFAULT_CONNECT_SECONDS
    try:
        seconds = int(written)
    except ValueError:
        raise SettingsError("store: `connect_timeout` must be a whole number of seconds.") from None
    return seconds if seconds > 0 else None
