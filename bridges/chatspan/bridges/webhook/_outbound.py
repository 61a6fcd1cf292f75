"""One signed POST to the reply URL, and what its outcome means for the outbox."""

import asyncio
from contextlib import aclosing, suppress
from uuid import uuid4

import aiohttp
import httpx
import msgspec
from httpx_aiohttp import AiohttpTransport

from chatspan.sdk import Address, NotSent, Part, Rejected, markdown

from ._errors import NoAnswer, Unavailable
from ._signing import sign

_MAX_ANSWER_BYTES = 65_536
_TRY_LATER = (408, 425, 429)
_UNAVAILABLE = 503
_PROXY_ERRORS = (502, 504, *range(520, 531))  # those from 520 on are Cloudflare's


class _Answer(msgspec.Struct):
    message_id: str | int


class Replies:
    """Its errors never hold the URL, which may have a key in it."""

    def __init__(self, url: str, secret: str) -> None:
        self._url, self._secret = url, secret
        self._transport = AiohttpTransport()

    async def close(self) -> None:
        await self._transport.aclose()

    async def post(self, to: Address, part: Part) -> str:
        id = part.nonce or uuid4().hex
        body = msgspec.json.encode(
            {
                "id": id,
                "account_id": to.account_id,
                "chat_id": to.chat_id,
                "thread_id": to.thread_id,
                "text": part.text,
                "markdown": markdown.to_markdown(part.tree),
                "quote_id": part.quote_id,
                "silent": part.silent,
                "buttons": part.keys,
                "files": part.files,
            }
        )
        headers = {"content-type": "application/json", "idempotency-key": id, **sign(self._secret, id, body)}
        timeouts = {"timeout": {"connect": 10, "read": 60}}
        request = httpx.Request("POST", self._url, headers=headers, content=body, extensions=timeouts)
        try:
            response = await self._transport.handle_async_request(request)
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            # The transport's ConnectError also stands for a connection that broke after the request was sent.
            cause = error.__cause__ or error
            if isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                raise Unavailable(f"reply_url cannot be reached ({type(cause).__name__})") from None
            raise NoAnswer(f"reply_url gave no answer ({type(cause).__name__})") from None
        async with aclosing(response):
            _raise_unless_taken(response)
            return await _message_id(response) or id


def _raise_unless_taken(response: httpx.Response) -> None:
    outcome = f"reply_url answered {response.status_code}"
    if response.status_code in (*_TRY_LATER, _UNAVAILABLE):
        wait = response.headers.get("retry-after", "")
        error = Unavailable if response.status_code == _UNAVAILABLE else NotSent
        raise error(outcome, retry_after=min(float(wait), 3600) if wait.isdecimal() else None)
    if response.status_code in _PROXY_ERRORS:
        raise NoAnswer(outcome)
    if response.is_server_error:
        raise ConnectionError(outcome)
    if response.is_redirect:
        raise Rejected(f"{outcome}. Redirects are not followed: set reply_url to the final address")
    if not response.is_success:
        raise Rejected(outcome)


async def _message_id(response: httpx.Response) -> str | None:
    """The receiver's own id, if it gives one. The reply has arrived whatever the body holds."""
    body = b""
    with suppress(httpx.HTTPError, TimeoutError, msgspec.DecodeError, UnicodeError, RecursionError):
        async with asyncio.timeout(5):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MAX_ANSWER_BYTES:
                    return None
        id = str(msgspec.json.decode(body, type=_Answer).message_id)
        return id if len(id) <= 512 and id.isprintable() else None
    return None
