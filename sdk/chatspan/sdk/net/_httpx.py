"""httpx on top of the aiohttp session, so that both clients make their connections in the same way."""

import ssl
from collections.abc import Callable

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from ._errors import Unreachable


class ConnectFailed(Unreachable, httpx.ConnectError):
    """`Unreachable`, in a form that code written for httpx catches."""


class Transport(AiohttpTransport):
    def __init__(self, open_session: Callable[[], aiohttp.ClientSession]) -> None:
        # The session brings the trust store. An empty context keeps the library from loading one that it never uses.
        super().__init__(client=open_session, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except httpx.ConnectError as error:
            cause = error.__cause__
            if isinstance(cause, Unreachable):
                raise ConnectFailed(cause.host, cause.reason) from None
            # The library says ConnectError for a later break too, but httpx's users take that as safe to repeat.
            raise httpx.ReadError(f"the connection broke ({type(cause).__name__})") from None
        except aiohttp.ClientError as error:  # one that the library does not translate, whose words may quote the URL
            raise httpx.RemoteProtocolError(f"the answer is malformed ({type(error).__name__})") from None
