"""Outgoing connections for adapters, providers and plugins, under one set of rules.

`client` is the usual choice. `session` costs less for each request, and speaks WebSocket. Both choose a proxy for
each URL, share one trust store, read no `.netrc`, and raise `Unreachable` when a request certainly never left.
Importing this package loads neither httpx nor aiohttp.
"""

from ._back_off import back_off
from ._clients import client, session
from ._download import download, read_capped
from ._errors import DownloadFailed, TooLarge, Unreachable
from ._proxies import ProxyUrl, proxy_for
from ._trust import tls_context

__all__ = [
    "DownloadFailed",
    "ProxyUrl",
    "TooLarge",
    "Unreachable",
    "back_off",
    "client",
    "download",
    "proxy_for",
    "read_capped",
    "session",
    "tls_context",
]
