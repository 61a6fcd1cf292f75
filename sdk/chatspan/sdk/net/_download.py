"""Reading a body whose size somebody else decides."""

import asyncio
from collections.abc import AsyncIterable, Mapping
from typing import TYPE_CHECKING

from ._errors import DownloadFailed, TooLarge, Unreachable

if TYPE_CHECKING:
    import aiohttp
    import httpx

_DOWNLOAD_SECONDS = 110  # the gateway gives an adapter's `download` two minutes
_CONNECT_SECONDS = 10


async def read_capped(chunks: AsyncIterable[bytes], max_bytes: int) -> bytes:
    """Join the chunks. Raises `TooLarge` as soon as they pass the limit."""
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > max_bytes:
            raise TooLarge(max_bytes)
    return bytes(body)


async def download(
    client: "httpx.AsyncClient | aiohttp.ClientSession",
    url: str,
    max_bytes: int,
    *,
    headers: Mapping[str, str] | None = None,
    seconds: float = _DOWNLOAD_SECONDS,
) -> bytes:
    """GET a file, following redirects. The limit counts the bytes after any decompression.

    Raises `TooLarge` or `DownloadFailed`. Both are an `AttachmentUnavailable`, and neither holds the URL.
    """
    import aiohttp

    try:
        async with asyncio.timeout(seconds):
            if isinstance(client, aiohttp.ClientSession):
                return await _with_aiohttp(client, url, max_bytes, headers)
            return await _with_httpx(client, url, max_bytes, headers)
    except Unreachable as error:
        reason = error.reason
    except (aiohttp.ClientError, OSError) as error:
        reason = type(error).__name__
    raise DownloadFailed(reason)  # outside the handlers, so that it carries no trace of the URL


async def _with_aiohttp(
    session: "aiohttp.ClientSession", url: str, max_bytes: int, headers: Mapping[str, str] | None
) -> bytes:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)  # the session's own is meant for short calls
    async with session.get(url, headers=headers, timeout=timeout) as response:
        _check_head(response.status, response.headers, max_bytes)
        return await read_capped(response.content.iter_any(), max_bytes)


async def _with_httpx(
    client: "httpx.AsyncClient", url: str, max_bytes: int, headers: Mapping[str, str] | None
) -> bytes:
    import httpx

    # httpx unpacks a whole chunk at once, however large it becomes, so ask for a body that is not compressed.
    headers = {"Accept-Encoding": "identity", **(headers or {})}
    try:
        request = client.build_request("GET", url, headers=headers)
        # httpx would read the whole body of each redirect that it follows, with no limit.
        for _ in range(client.max_redirects + 1):
            response = await client.send(request, stream=True, follow_redirects=False)
            try:
                if response.next_request is None:
                    _check_head(response.status_code, response.headers, max_bytes)
                    return await read_capped(response.aiter_bytes(), max_bytes)
                request = response.next_request
            finally:
                await response.aclose()
        reason = "TooManyRedirects"
    except Unreachable:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        reason = type(error).__name__
    raise DownloadFailed(reason)


def _check_head(status: int, headers: Mapping[str, str], max_bytes: int) -> None:
    if status != 200:
        raise DownloadFailed(f"the server answered {status}", status)
    length = headers.get("Content-Length", "")
    if length.isdecimal() and int(length) > max_bytes and "Content-Encoding" not in headers:
        raise TooLarge(max_bytes)
