"""python-telegram-bot's `Bot` over aiohttp, with plain dicts in and out and the SDK's errors."""

import json
import logging
import re
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from telegram import Bot, InputFile, error
from telegram.request import BaseRequest, RequestData

from chatspan.sdk import AttachmentUnavailable, NotSent, Rejected, net

from ._errors import BadRequest, ChatMoved, PollConflict, TokenRefused, Unsupported
from ._settings import TelegramSettings

log = logging.getLogger("chatspan.telegram")

# Far more than Telegram's 30 sends a second can fill. A burst queues, which costs less than connecting.
_CONNECTIONS = 100
_TRANSFER_SECONDS = 110
_JSON = "application/json"
# Every server has these, so a 404 for one of them means a wrong token or address.
_BASIC_METHODS = frozenset({"getMe", "getUpdates", "sendMessage", "getWebhookInfo", "setWebhook", "deleteWebhook"})
_NO_SUCH_METHOD = re.compile(rb"(?i)method (?:is )?not (?:found|supported|implemented)|(?:unknown|unsupported) method")
_UNSUPPORTED_SECONDS = 3600  # by then the server may have been upgraded


class _NotAccepted(error.TelegramError):
    """The request never left, or was throttled."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class _MethodNotFound(error.TelegramError):
    """The server lacks the method, unless it answers every method this way."""


class _Transport(BaseRequest):
    """The SDK's aiohttp session, behind the library's public interface for transports.

    The library's own transport scans its whole pool for each request, which is most of a bot's CPU.
    """

    def __init__(self, settings: TelegramSettings) -> None:
        self._seconds = settings.timeout_seconds
        self.session = net.session(settings.proxy, timeout=self.deadline(self._seconds), connections=_CONNECTIONS)

    @property
    def read_timeout(self) -> float:
        return self._seconds

    def deadline(self, seconds: float) -> aiohttp.ClientTimeout:
        # Connecting gives up first, since only then is it certain that nothing was sent.
        return aiohttp.ClientTimeout(total=seconds, connect=seconds / 2)

    async def initialize(self) -> None:
        """The session is made with the transport."""

    async def shutdown(self) -> None:
        await self.session.close()

    async def do_request(
        self,
        url: str,
        method: str,
        request_data: RequestData | None = None,
        read_timeout: Any = None,
        write_timeout: Any = None,
        connect_timeout: Any = None,
        pool_timeout: Any = None,
    ) -> tuple[int, bytes]:
        assert request_data is not None
        if request_data.contains_files:
            form = aiohttp.FormData(request_data.json_parameters, quote_fields=False)
            for field, (filename, content, mime_type) in request_data.multipart_data.items():
                name = re.sub(r"[\x00-\x1f\x7f]", " ", filename)  # it goes into a header
                form.add_field(field, content, filename=name, content_type=mime_type)
            options: dict[str, Any] = {"data": form, "timeout": self.deadline(_TRANSFER_SECONDS)}
        else:
            options = {"data": aiohttp.BytesPayload(msgspec.json.encode(request_data.parameters), content_type=_JSON)}
            if read_timeout:
                options["timeout"] = self.deadline(read_timeout)
        try:
            async with self.session.post(url, allow_redirects=False, **options) as response:
                status = response.status
                body = await response.read()
        except net.Unreachable as cause:
            raise _NotAccepted(f"cannot connect to Telegram: {cause.reason}") from None
        except TimeoutError:
            raise error.TimedOut("no answer in time") from None
        except (aiohttp.ClientError, OSError) as cause:
            raise error.NetworkError(f"the connection failed ({type(cause).__name__})") from None
        # The library turns the other statuses into its errors. These it would blur with a different cause.
        if status == 429:
            wait = None
            with suppress(ValueError, KeyError, TypeError):
                wait = json.loads(body)["parameters"]["retry_after"]
            raise _NotAccepted("rate limited by Telegram", wait)
        not_found = status in (404, 501) or (status == 400 and _NO_SUCH_METHOD.search(body))
        if not_found and url.rpartition("/")[2] not in _BASIC_METHODS:
            raise _MethodNotFound("no such method")
        if status == 413:
            raise error.BadRequest("the request is too large")
        return status, body

    @staticmethod
    def parse_json_payload(payload: bytes) -> Any:
        try:
            return msgspec.json.decode(payload)
        except (msgspec.DecodeError, UnicodeError):
            pass  # msgspec is several times faster, but it refuses half of a surrogate pair, which a cut name may hold
        try:
            return json.loads(payload.decode(errors="replace"))
        except ValueError:  # the library would log the page, and a proxy's page may repeat the URL
            raise error.TelegramError("the answer is not JSON") from None


class _Bot(Bot):
    __slots__ = ()
    # Private: the library's debug lines hold the token and every message, a stranger's too. A level on its public
    # logger would also silence a host program's own bots, and any logging configuration could undo it.
    _LOGGER = logging.Logger("telegram.Bot", logging.INFO)

    def call_raw(self, method: str, params: dict[str, Any], seconds: float | None) -> Awaitable[Any]:
        """Call a method with a dict, and get a dict back."""
        # Private: the public `do_api_request` issues a warning for each method that the library knows. The typed
        # methods build objects for every answer, and one malformed update would fail its whole batch.
        return self._do_post(method, params, read_timeout=seconds)


class Api:
    """Makes each call once. No error that leaves here holds the token."""

    upload = InputFile

    def __init__(self, settings: TelegramSettings, settings_path: str) -> None:
        self._token = settings.token.get_secret_value()
        self._settings_path = settings_path
        self._unsupported_until: dict[str, float] = {}
        self._files_url = f"{settings.api_url}/file/bot{self._token}"
        self._transport = _Transport(settings)
        self._poll_transport = _Transport(settings)  # a pool of its own, so that a poll never waits behind sends
        self._bot = _Bot(
            self._token, f"{settings.api_url}/bot", request=self._transport, get_updates_request=self._poll_transport
        )

    async def close(self) -> None:
        await self._transport.shutdown()
        await self._poll_transport.shutdown()

    async def call(self, method: str, params: dict[str, Any] | None = None, seconds: float | None = None) -> Any:
        """Raises `NotSent` or `Rejected` if the call had no effect, and `ConnectionError` if it may have had one."""
        if method in self._unsupported_until and time.monotonic() < self._unsupported_until[method]:
            raise Unsupported(method)
        try:
            return await self._bot.call_raw(method, params or {}, seconds)
        except _MethodNotFound:
            failure: Exception = Unsupported(method)
        except error.TelegramError as cause:
            failure = self._translate(cause)
        if isinstance(failure, Unsupported):
            await self._confirm_unsupported(method)
        raise failure  # outside the handler, so that it carries no trace of the URL

    async def _confirm_unsupported(self, method: str) -> None:
        """A wrong token or a proxy with no server behind it draws a 404 too. Then this raises `NotSent`."""
        try:
            await self.call("getMe")
        except (ConnectionError, Rejected) as cause:
            raise NotSent(str(cause)) from None
        log.warning("%s: the Bot API server has no method %s, so the bot does without it", self._settings_path, method)
        self._unsupported_until[method] = time.monotonic() + _UNSUPPORTED_SECONDS

    async def download(self, file_id: str, max_bytes: int) -> bytes:
        try:
            file = await self.call("getFile", {"file_id": file_id})
            if file.get("file_size", 0) > max_bytes:
                raise net.TooLarge(max_bytes)
            url = f"{self._files_url}/{file.get('file_path')}"
            return await net.download(self._transport.session, url, max_bytes, seconds=_TRANSFER_SECONDS)
        except BadRequest as refusal:
            reason = "Telegram gives bots no file over 20 MB" if refusal.says("too big") else "it is gone"
        except (NotSent, Rejected, ConnectionError, net.DownloadFailed):
            reason = "Telegram did not deliver it"
        raise AttachmentUnavailable(reason)

    def _translate(self, cause: error.TelegramError) -> Exception:
        message = cause.message.partition(". Parsing the server")[0].replace(self._token, "<token>")
        match cause:
            case _NotAccepted():
                return NotSent(message, retry_after=cause.retry_after)
            case error.ChatMigrated():
                return ChatMoved(cause.new_chat_id)
            case error.InvalidToken():
                return TokenRefused(
                    f"Telegram refused {self._settings_path}.token ({message}). Copy it again from @BotFather, "
                    f"and check {self._settings_path}.api_url if that is set."
                )
            case error.Conflict():
                return PollConflict(message)
            case error.BadRequest() if pause := re.search(r"(?i)too many requests: retry after (\d+)", message):
                return NotSent("rate limited by Telegram", retry_after=int(pause[1]))  # seen for uploads
            case error.BadRequest():
                return BadRequest(f"Telegram refused the request: {message}")
            case error.Forbidden():
                return Rejected(f"Telegram refused the request: {message}")
        return ConnectionError(f"Telegram: {message}")
