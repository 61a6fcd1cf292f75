"""One signed POST to the reply URL, and what its outcome means for the outbox."""

import asyncio
from contextlib import suppress
from uuid import uuid4

import aiohttp
import msgspec
from pydantic import SecretStr
from yarl import URL

from chatspan.sdk import Address, NotSent, Part, Rejected, markdown, net

from ._errors import NoAnswer, Unavailable
from ._signing import sign

_MAX_ANSWER_BYTES = 65_536
_KEEPALIVE_SECONDS = 5  # many servers close an idle connection after that, which would leave a reply in doubt
_MAX_RETRY_AFTER_SECONDS = 3600
_TRY_LATER = (408, 425, 429)
_UNAVAILABLE = 503
_PROXY_ERRORS = (502, 504, *range(520, 531))  # those from 520 on are Cloudflare's


class _Answer(msgspec.Struct):
    message_id: str | int


class Replies:
    """Its errors never hold the URL, which may have a key in it."""

    def __init__(self, url: str, secret: str, proxy: SecretStr | None) -> None:
        # A URL that needs no escaping is sent exactly as typed, since its query may hold a signature.
        self._url = URL(url, encoded=url.isascii() and " " not in url)
        self._secret = secret
        self._session = net.session(
            proxy,
            headers={"User-Agent": "chatspan", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(connect=10, sock_read=60),
            keepalive_seconds=_KEEPALIVE_SECONDS,
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, to: Address, part: Part) -> str:
        """Send the part once, and return the message's id."""
        reply_id = part.nonce or uuid4().hex
        body = msgspec.json.encode(
            {
                "id": reply_id,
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
        headers = {"content-type": "application/json", "idempotency-key": reply_id}
        headers |= sign(self._secret, reply_id, body)
        try:
            response = await self._session.post(self._url, data=body, headers=headers, allow_redirects=False)
        except net.Unreachable as error:
            raise Unavailable(f"reply_url cannot be reached: {error.reason}") from None
        except aiohttp.ClientError as error:
            raise NoAnswer(f"reply_url gave no answer ({type(error).__name__})") from None
        async with response:
            _raise_unless_accepted(response)
            return await _message_id(response) or reply_id


def _raise_unless_accepted(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if 200 <= status < 300:
        return
    outcome = f"reply_url answered {status}"
    if status == _UNAVAILABLE:
        raise Unavailable(outcome, retry_after=_retry_after(response))
    if status in _TRY_LATER:
        raise NotSent(outcome, retry_after=_retry_after(response))
    if status in _PROXY_ERRORS:
        raise NoAnswer(outcome)
    if 500 <= status < 600:
        raise ConnectionError(outcome)
    if 300 <= status < 400:
        raise Rejected(f"{outcome}. Redirects are not followed: set reply_url to the final address")
    raise Rejected(outcome)


def _retry_after(response: aiohttp.ClientResponse) -> float | None:
    seconds = response.headers.get("retry-after", "")
    return min(float(seconds), _MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else None


async def _message_id(response: aiohttp.ClientResponse) -> str | None:
    """The receiver's own id, if it gives one. The reply has arrived whatever the body holds."""
    with suppress(aiohttp.ClientError, OSError, net.TooLarge, msgspec.DecodeError, UnicodeError, RecursionError):
        async with asyncio.timeout(5):
            body = await net.read_capped(response.content.iter_any(), _MAX_ANSWER_BYTES)
        message_id = str(msgspec.json.decode(body, type=_Answer).message_id)
        if len(message_id) <= 512 and message_id.isprintable():
            return message_id
    return None
