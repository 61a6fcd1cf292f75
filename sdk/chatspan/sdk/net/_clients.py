"""The two HTTP clients. Each library is slow to import, so it is imported when its client is first made."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import SecretStr

from ._proxies import ProxyRules

if TYPE_CHECKING:
    import aiohttp
    import httpx

_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_CONNECTIONS = 100
_KEEPALIVE_SECONDS = 15


def client(
    proxy: SecretStr | str | None = None,
    *,
    base_url: str = "",
    headers: Mapping[str, str] | None = None,
    timeout: "httpx.Timeout | float | None" = None,
    connections: int = _CONNECTIONS,
) -> "httpx.AsyncClient":
    """An httpx client, which the caller closes. `proxy` is the setting, and wins over the environment.

    Unless `timeout` is given, it waits 10 seconds to connect and 60 for each read. `connections=0` is no limit.
    """
    import httpx

    from ._aiohttp import open_session
    from ._httpx import Transport

    rules = ProxyRules(proxy)
    if timeout is None:
        timeout = httpx.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS)
    # The session is opened by the first request, so that a client can be made before the event loop runs.
    transport = Transport(lambda: open_session(rules, connections=connections, keepalive_seconds=_KEEPALIVE_SECONDS))
    return httpx.AsyncClient(transport=transport, base_url=base_url, headers=headers, timeout=timeout, trust_env=False)


def session(
    proxy: SecretStr | str | None = None,
    *,
    headers: Mapping[str, str] | None = None,
    timeout: "aiohttp.ClientTimeout | None" = None,
    connections: int = _CONNECTIONS,
    keepalive_seconds: float = _KEEPALIVE_SECONDS,
) -> "aiohttp.ClientSession":
    """An aiohttp session with the defaults of `client`, and no cookies. Call it while the event loop runs.

    aiohttp follows redirects unless a request has `allow_redirects=False`. Pass that where a request must not be
    repeated, since after a redirect `Unreachable` speaks only of the last address.
    """
    import aiohttp

    from ._aiohttp import open_session

    if timeout is None:
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
    return open_session(
        ProxyRules(proxy),
        headers=headers,
        timeout=timeout,
        connections=connections,
        keepalive_seconds=keepalive_seconds,
    )
