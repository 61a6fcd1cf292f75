"""Takes updates by polling or by webhook, and acknowledges each only once the inbox has it."""

import asyncio
import hashlib
import hmac
import json
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from chatspan.sdk import ChannelFatal, HttpRequest, HttpResponse, InboundEvent, Inbox, NotSent, net

from ._content import Json
from ._errors import BadRequest, PollConflict, TokenRefused
from ._inbound import UPDATE_KINDS, Ignored, read_update
from ._settings import TelegramSettings

if TYPE_CHECKING:
    from ._api import Api

_LONGEST_WAIT_SECONDS = 30
_CONFLICT_SECONDS = 90
_IDLE_POLL_SECONDS = 0.5  # the least time between polls that bring nothing new
_WEBHOOK_CHECK_SECONDS = 60
_RECENT_ERROR_SECONDS = 180


def leftover_webhook(settings_path: str) -> tuple[str, str]:
    """The problem and its fix."""
    return (
        "A webhook is set for this bot, so Telegram refuses to be polled.",
        f"If no other program needs it, set {settings_path}.delete_webhook = true.",
    )


def digest(text: str) -> str:
    """Stands for a token or URL where the text itself must not be shown or stored."""
    return hashlib.sha256(f"chatspan webhook {text}".encode()).hexdigest()


class Receiver:
    def __init__(self, api: "Api", inbox: Inbox, settings: TelegramSettings, me: Json, settings_path: str) -> None:
        self._api = api
        self._inbox = inbox
        self._settings = settings
        self._me = me
        self._settings_path = settings_path

    async def poll(self) -> None:
        """Ask for updates until cancelled. A poll's offset acknowledges those before it, so they are stored first."""
        # The first poll returns at once, which shows without delay that the account works.
        # No offset is stored: update ids may start again lower, and the inbox drops what comes twice.
        params: Json = {"timeout": 0, "allowed_updates": UPDATE_KINDS}
        deadline = self._settings.poll_seconds + self._settings.timeout_seconds
        failures = 0
        conflict_until = 0.0
        while True:
            began = time.monotonic()
            try:
                updates = await self._api.call("getUpdates", params, deadline)
            except TokenRefused:
                raise
            except (NotSent, ConnectionError) as error:
                problem = f"Polling failed. {error}"
                if isinstance(error, PollConflict) and "webhook" in str(error).lower():
                    if await self._remove_webhook():
                        await asyncio.sleep(net.back_off(1))  # another program may keep setting it
                        continue
                    problem = " ".join(leftover_webhook(self._settings_path))
                elif isinstance(error, PollConflict):
                    problem = "Another program polls with this bot's token, and takes some messages. Stop it."
                    # Two pollers take turns, so the next good poll does not show that the other has gone.
                    conflict_until = time.monotonic() + _CONFLICT_SECONDS
                self._inbox.trouble(problem)
                failures += 1
                retry_after = getattr(error, "retry_after", None)
                await asyncio.sleep(retry_after or net.back_off(failures, _LONGEST_WAIT_SECONDS))
                continue
            if time.monotonic() > conflict_until:
                failures = 0
                self._report_alive(deadline)
            previous = params
            params = {"timeout": self._settings.poll_seconds, "allowed_updates": UPDATE_KINDS}
            if updates:
                await self._store_updates(updates)
                params["offset"] = updates[-1]["update_id"] + 1
            # Some servers and proxies hold no poll open, and some ignore the offset.
            nothing_new = not updates or params["offset"] == previous.get("offset")
            if nothing_new and previous["timeout"]:
                await asyncio.sleep(began + _IDLE_POLL_SECONDS - time.monotonic())

    async def listen(self, url: str) -> None:
        """Serve the webhook until cancelled. Telegram sends an update again until it is answered with 200."""
        configured = self._settings.webhook_secret
        token = self._settings.token.get_secret_value()
        secret = configured.get_secret_value() if configured else digest(token)

        async def handle(request: HttpRequest) -> HttpResponse:
            offered = request.headers.get("x-telegram-bot-api-secret-token", "")
            if not (offered.isascii() and hmac.compare_digest(offered, secret)):
                return HttpResponse(403, "The secret token is missing or wrong.")
            try:
                update = json.loads(request.body)
            except (ValueError, RecursionError):
                return HttpResponse(400, "The body is not JSON.")
            await self._store_updates([update])
            return HttpResponse()

        async with self._inbox.route(urlsplit(url).path or "/", handle):
            await self._inbox.remember("webhook", digest(url))
            try:
                await self._api.call(
                    "setWebhook", {"url": url, "secret_token": secret, "allowed_updates": UPDATE_KINDS}
                )
            except BadRequest as error:
                if error.says("resolve"):  # a name that is not in the DNS yet may be there soon
                    raise
                raise ChannelFatal(
                    f"{self._settings_path}.webhook_url must be HTTPS, on port 443, 80, 88 or 8443. {error}"
                ) from None
            while True:
                await self._check_webhook(url)
                await asyncio.sleep(_WEBHOOK_CHECK_SECONDS)

    async def _check_webhook(self, url: str) -> None:
        try:
            info = await self._api.call("getWebhookInfo")
        except TokenRefused:
            raise
        except (NotSent, ConnectionError) as error:  # updates may still be arriving, so the route stays
            self._inbox.trouble(f"The webhook could not be checked. {error}")
            return
        if info["url"] != url:
            self._inbox.trouble("Another program changed this bot's webhook. Stop it, and restart this one.")
        elif info["pending_update_count"] and info.get("last_error_date", 0) > time.time() - _RECENT_ERROR_SECONDS:
            self._inbox.trouble(f"Telegram cannot reach the webhook: {info.get('last_error_message')}")
        else:
            self._report_alive(_WEBHOOK_CHECK_SECONDS + self._settings.timeout_seconds)

    async def _remove_webhook(self) -> bool:
        """Remove a webhook that this account set, or that the operator has given up."""
        url = (await self._api.call("getWebhookInfo"))["url"]
        ours = (await self._inbox.recall()).get("webhook") == digest(url)
        removable = bool(url) and (ours or self._settings.delete_webhook)
        if removable:
            await self._api.call("deleteWebhook")
        return removable

    def _report_alive(self, within: float) -> None:
        self._inbox.alive(bot_id=str(self._me["id"]), link=f"https://t.me/{self._me['username']}", within=within)

    async def _store_updates(self, updates: list[Json]) -> None:
        events: list[InboundEvent] = []
        presses: list[str] = []
        for update in updates:
            body: Any = None
            migration = None
            try:
                kind = next(key for key in update if key != "update_id")
                body = update[kind]
                if kind == "callback_query":
                    presses.append(body["id"])
                if "migrate_to_chat_id" in body or "migrate_from_chat_id" in body:
                    chat_id = body["chat"]["id"]
                    migration = (
                        str(body.get("migrate_from_chat_id", chat_id)),
                        str(body.get("migrate_to_chat_id", chat_id)),
                    )
                else:
                    events += read_update(kind, body, update["update_id"], self._me)
            except Ignored as reason:
                self._set_aside(str(reason), body)
            except (LookupError, TypeError, AttributeError, ValueError, StopIteration, RecursionError) as error:
                self._set_aside(f"the update could not be read ({type(error).__name__})", body)
            if migration:  # what came before it is stored first, so that it moves with the chat
                await self._put(events)
                events = []
                await self._inbox.chat_moved(*migration)
        await self._put(events)
        if presses:  # this only stops the button's spinner, so it is not worth a long wait or a retry
            answers = (
                self._api.call("answerCallbackQuery", {"callback_query_id": press}, seconds=2) for press in presses
            )
            await asyncio.gather(*answers, return_exceptions=True)

    async def _put(self, events: list[InboundEvent]) -> None:
        if events:
            await self._inbox.put(*events)

    def _set_aside(self, reason: str, body: Any) -> None:
        match body:
            case {"chat": {"id": int(chat_id)}, "message_id": int(message_id)}:
                self._inbox.set_aside(reason, chat_id=str(chat_id), message_id=str(message_id))
            case _:
                self._inbox.set_aside(reason)
