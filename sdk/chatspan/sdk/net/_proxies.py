"""Which proxy a URL goes through: the `proxy` setting, or else the one that the environment names."""

import ipaddress
import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, SecretStr

from .._settings import Secret
from ._errors import Unreachable

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks4": 1080, "socks4a": 1080, "socks5": 1080, "socks5h": 1080}
_TLS_SCHEMES = ("https", "wss")
_MALFORMED = "should be a URL such as http://host:3128 or socks5://user:URL-encoded-password@host:1080"
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]+)")

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    port: int
    username: str = field(repr=False)
    password: str = field(repr=False)
    url: str = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        """Raises a `ValueError` that does not quote the URL."""
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:  # its words may quote the password
            raise ValueError(_MALFORMED) from None
        # An unescaped "/", "?" or "#" in a password ends the host early, and would have the user's name dialled.
        has_rest = parts.path not in ("", "/") or "?" in url or "#" in url
        has_blanks = " " in url or not url.isprintable()
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or port == 0 or has_rest or has_blanks:
            raise ValueError(_MALFORMED)
        return cls(
            scheme=parts.scheme,
            host=parts.hostname,
            port=port or _DEFAULT_PORTS[parts.scheme],
            username=unquote(parts.username or ""),
            password=unquote(parts.password or ""),
            url=url,
        )

    @property
    def headers(self) -> dict[str, str]:
        """What an HTTP proxy is sent to log in."""
        if not (self.username or self.password):
            return {}
        credentials = b64encode(f"{self.username}:{self.password}".encode()).decode()
        return {"Proxy-Authorization": f"Basic {credentials}"}


def _validated(url: SecretStr | None) -> SecretStr | None:
    if not url:
        return None
    Proxy.parse(url.get_secret_value())
    return url


ProxyUrl = Annotated[Secret | None, AfterValidator(_validated)]
"""The type of a `proxy` setting: an HTTP, HTTPS or SOCKS URL, kept secret. An empty one is `None`."""


class ProxyRules:
    """The setting and the environment's variables, as they were when this was made."""

    def __init__(self, setting: SecretStr | str | None) -> None:
        url = setting.get_secret_value() if isinstance(setting, SecretStr) else setting
        self._setting = Proxy.parse(url) if url else None
        self._for_plain = _first_set("http_proxy", "all_proxy")
        self._for_tls = _first_set("https_proxy", "all_proxy")
        no_proxy = _first_set("no_proxy")
        self._exceptions = no_proxy[1].lower().replace(",", " ").split() if no_proxy else []
        self.has_proxy = bool(self._setting or self._for_plain or self._for_tls)
        self.choose = lru_cache(maxsize=256)(self._choose)

    def _choose(self, scheme: str, host: str, port: int) -> Proxy | None:
        if self._setting:
            return self._setting
        variable = self._for_tls if scheme in _TLS_SCHEMES else self._for_plain
        host = host.lower().rstrip(".")
        if not variable or _is_loopback(host) or any(_covers(entry, host, port) for entry in self._exceptions):
            return None
        name, url = variable
        try:
            return Proxy.parse(url if "://" in url else f"http://{url}")
        except ValueError as error:
            # Going direct instead would send traffic where the operator does not want it.
            raise Unreachable(host, f"the variable {name} {error}") from None


def proxy_for(url: str, proxy: SecretStr | str | None = None) -> str | None:
    """The URL of the proxy for `url`, with its password, for a library that makes its own connections.

    `proxy` is the setting, if there is one. Raises `Unreachable` if the variable that applies is malformed.
    """
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme in _TLS_SCHEMES else 80)
    chosen = ProxyRules(proxy).choose(parts.scheme, parts.hostname or "", port)
    return chosen.url if chosen else None


def _first_set(*names: str) -> tuple[str, str] | None:
    """The name and value of the first variable that is not empty. Lower case comes first, as it does for curl."""
    for name in names:
        for spelling in (name, name.upper()):
            if value := os.environ.get(spelling, "").strip():
                return spelling, value
    return None


def _ip_address(host: str) -> IpAddress | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _is_loopback(host: str) -> bool:
    if address := _ip_address(host):
        return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0, and people copy it
    return host == "localhost" or host.endswith(".localhost")


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY applies: `*`, a domain, an address or a network, perhaps with a port."""
    if entry == "*":
        return True
    if with_port := _HOST_AND_PORT.fullmatch(entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    if address := _ip_address(host):
        try:
            return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
        except ValueError:  # the entry is a name, and names are not looked up
            return False
    domain = entry.removeprefix("*").strip(".")
    return host == domain or host.endswith(f".{domain}")
