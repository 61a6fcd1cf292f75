"""The connection to the span collector. The exporter speaks through `requests`, which is given our network rules."""

import ssl
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from chatspan.sdk import net

# Under our rules the proxy looks names up. `requests` has it do so only for these spellings.
_RESOLVING_SCHEMES = {"socks4": "socks4a", "socks5": "socks5h"}


def collector_session() -> requests.Session:
    session = requests.Session()
    # Otherwise it would choose proxies by its own rules, and let `.netrc` replace the configured Authorization header.
    session.trust_env = False
    session.mount("http://", _Adapter())
    session.mount("https://", _Adapter())
    return session


class _Adapter(HTTPAdapter):
    """`verify` is `True` unless OTEL_EXPORTER_OTLP_CERTIFICATE names a CA file, which then is all that is trusted.

    urllib3 loads any CA file or client certificate into the context that it is given. All of the gateway's clients
    share one context, so that one is handed over only when there is nothing to load.
    """

    _has_own_cas = False
    _own_context: ssl.SSLContext | None = None

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        # A malformed proxy variable raises here, so the exporter logs it and nothing goes direct.
        proxy = net.proxy_for(request.url or "")
        options["proxies"] = {"all": _resolving_names(proxy)} if proxy else {}
        self._has_own_cas = options.get("verify", True) is not True
        if not (request.url or "").startswith("https:"):
            options["cert"] = None  # it is for the collector, and any TLS here is a proxy's
        return super().send(request, *args, **options)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        if proxy.startswith("https:") and not self._has_own_cas:
            options["proxy_ssl_context"] = _shared_context()
        return super().proxy_manager_for(proxy, **options)

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        if verify and host["scheme"] == "https":
            is_shared = verify is True and not cert
            pool["ssl_context"] = _shared_context() if is_shared else self._context_to_load_into(verify is True)
        return host, pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Left empty. `requests` would add certifi's CAs here, and stop verifying an HTTPS proxy for a plain URL.

        All that verification needs is among the pool's attributes.
        """

    def _context_to_load_into(self, trusts_system: bool) -> ssl.SSLContext:
        """Python 3.13's default context refuses many a company's CA that the gateway's other clients accept."""
        if self._own_context is None:
            self._own_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if trusts_system:
                self._own_context.load_default_certs()
        return self._own_context


def _shared_context() -> ssl.SSLContext:
    # urllib3 sets this protocol on any context that it is given, so it gets the one that has it already.
    return net.tls_context(alpn="http/1.1")


def _resolving_names(proxy: str) -> str:
    scheme, _, rest = proxy.partition("://")
    return f"{_RESOLVING_SCHEMES.get(scheme.lower(), scheme.lower())}://{rest}"
