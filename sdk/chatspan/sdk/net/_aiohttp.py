"""The aiohttp session beneath both clients. Every connection is made here."""

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from ssl import SSLContext
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from aiohttp.tracing import Trace
from multidict import CIMultiDict
from yarl import URL

from ._errors import Unreachable
from ._proxies import Proxy, ProxyRules
from ._trust import tls_context

_ALPN = "http/1.1"
_PROXY_SECONDS = 30


class ConnectFailed(Unreachable, aiohttp.ClientConnectionError):
    """`Unreachable`, in a form that code written for aiohttp catches."""


def open_session(
    rules: ProxyRules,
    *,
    connections: int,
    keepalive_seconds: float,
    headers: Mapping[str, str] | None = None,
    timeout: aiohttp.ClientTimeout | None = None,
) -> aiohttp.ClientSession:
    # aiohttp's own `trust_env` stays off. It reads .netrc, knows no SOCKS, and uses a thread for each request.
    return aiohttp.ClientSession(
        connector=_Connector(rules, connections, keepalive_seconds),
        request_class=_Request,
        middlewares=(_notice_refused_login,) if rules.has_proxy else (),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
        timeout=timeout or aiohttp.ClientTimeout(),
    )


class _Request(aiohttp.ClientRequest):
    """Takes the trust store when it is first needed. A connector would want it before any request is made."""

    @property
    def ssl(self) -> "SSLContext | bool | aiohttp.Fingerprint":
        """aiohttp reads it only when it opens a connection."""
        chosen = super().ssl
        return tls_context(alpn=_ALPN) if chosen is True and self.is_ssl() else chosen


class _ResponseWithoutRetry(aiohttp.ClientResponse):
    """aiohttp sends a PUT or DELETE again if its connection breaks. The first may have had its effect, and a failure
    to connect for the second would then pass for `Unreachable`. So a break gets an error that aiohttp does not retry.
    """

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        try:
            return await super().start(connection)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            raise aiohttp.ClientConnectionError(f"the connection broke ({type(error).__name__})") from None


class _Connector(aiohttp.TCPConnector):
    """Chooses the route of each request, and of each redirect.

    aiohttp writes a request only after `connect` has returned. So whatever fails in there, the request never left.
    """

    def __init__(self, rules: ProxyRules, connections: int, keepalive_seconds: float) -> None:
        super().__init__(limit=connections, keepalive_timeout=keepalive_seconds)
        self._rules = rules
        self._keepalive_seconds = keepalive_seconds
        self._pools: dict[tuple[Proxy, bool], aiohttp.TCPConnector] = {}

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Trace], timeout: aiohttp.ClientTimeout
    ) -> Connection:
        if req.method in ("PUT", "DELETE"):
            req.response_class = _ResponseWithoutRetry
        proxy = None
        try:
            if self._rules.has_proxy:
                proxy = self._rules.choose(req.url.scheme, req.host, req.port or 0)
            if proxy is None:
                return await super().connect(req, traces, timeout)
            # aiohttp's `sock_connect` does not cover the wait for the proxy's answer.
            async with asyncio.timeout(timeout.connect or timeout.sock_connect or _PROXY_SECONDS):
                return await self._route_through(proxy, req).connect(req, traces, timeout)
        except Exception as error:
            reason = _explain(error)
            if proxy:
                reason += f" (through the proxy {proxy.host}:{proxy.port})"
        # Raised outside the handler, since the library's error may quote the URL or the proxy's password.
        raise ConnectFailed(req.host, reason)

    async def close(self, **options: Any) -> None:
        for pool in self._pools.values():
            await pool.close(**options)
        await super().close(**options)

    def _route_through(self, proxy: Proxy, request: aiohttp.ClientRequest) -> aiohttp.TCPConnector:
        """Prepare the request for the proxy, and return the pool of connections to use."""
        # aiohttp speaks to HTTP proxies itself, but tunnels only TLS. A plain WebSocket needs a tunnel too.
        needs_tunnel = proxy.scheme.startswith("socks") or (not request.is_ssl() and "Upgrade" in request.headers)
        if not needs_tunnel:
            address = URL.build(scheme=proxy.scheme, host=proxy.host, port=proxy.port)
            if request.is_ssl():
                request.update_proxy(address, None, CIMultiDict(proxy.headers))  # sent with CONNECT only
            else:
                request.update_proxy(address, None, None)
                if not request.url.raw_path.strip("/"):  # aiohttp would ask the proxy for a URL without any path
                    request.url = request.url.with_path("/", keep_query=True)
                request.headers.update(proxy.headers)  # the proxy reads this request, and removes the header
        key = (proxy, needs_tunnel)
        if key not in self._pools:
            self._pools[key] = self._open_pool(proxy, needs_tunnel)
        return self._pools[key]

    def _open_pool(self, proxy: Proxy, needs_tunnel: bool) -> aiohttp.TCPConnector:
        proxy_tls = tls_context(alpn=_ALPN) if proxy.scheme == "https" else None
        if not needs_tunnel:
            return aiohttp.TCPConnector(
                limit=self.limit, keepalive_timeout=self._keepalive_seconds, ssl=proxy_tls or True
            )

        from aiohttp_socks import ProxyConnector, ProxyType

        kinds = {"socks4": ProxyType.SOCKS4, "socks5": ProxyType.SOCKS5}
        return ProxyConnector(
            host=proxy.host,
            port=proxy.port,
            proxy_type=kinds.get(proxy.scheme.rstrip("ah"), ProxyType.HTTP),
            username=proxy.username,
            password=proxy.password,
            rdns=True,  # the proxy looks names up, since this machine may be unable to
            proxy_ssl=proxy_tls,
            limit=self.limit,
            keepalive_timeout=self._keepalive_seconds,
        )


async def _notice_refused_login(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Without a tunnel, a proxy's refusal looks like the server's answer, though the server saw nothing."""
    response = await send(request)
    if response.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED and request.proxy and not request.is_ssl():
        response.close()
        proxy = f"{request.proxy.host}:{request.proxy.port}"
        raise ConnectFailed(request.host, f"the proxy answered {response.status} (through the proxy {proxy})")
    return response


def _explain(error: BaseException) -> str:
    """Why connecting failed, in words that hold no URL."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    match error:
        case Unreachable():
            return error.reason
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status}"
        case TimeoutError():
            return "no connection in time"
        case ssl.SSLCertVerificationError():
            detail = getattr(error, "verify_message", None) or error
            return f"the certificate is not trusted ({detail}); a private CA goes into SSL_CERT_FILE"
        case ssl.SSLError():
            return f"TLS failed ({getattr(error, 'reason', None) or type(error).__name__})"
        case socket.gaierror():
            return "the name was not found"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
    if type(error).__module__.startswith("aiohttp_socks"):  # its words are fixed, or the proxy's status line
        return str(error)
    return type(error).__name__
