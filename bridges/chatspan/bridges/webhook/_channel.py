"""The webhook account: its settings and its route."""

import asyncio
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from cachetools import TTLCache
from pydantic import Field, SecretStr, field_validator

from chatspan.sdk import (
    Address,
    Channel,
    ChannelSettings,
    HttpRequest,
    HttpResponse,
    Inbox,
    InvalidEvent,
    Limits,
    NotSent,
    Part,
    Rejected,
    Secret,
    net,
)

from ._errors import NoAnswer, Unavailable
from ._inbound import read_event
from ._signing import TOLERANCE_SECONDS, signing_key, verify

_RETRY_SECONDS = 150  # a reply that is still being tried fails again within this


class WebhookSettings(ChannelSettings):
    secret: Secret = Field(description="Signs requests in both directions. At least 16 characters.")
    reply_url: Secret = Field(description="Where replies are posted.")
    proxy: net.ProxyUrl = Field(None, description="An HTTP or SOCKS proxy for the replies.")
    route: str | None = Field(
        None, pattern=r"^/[\w./~-]*$", description='The path that takes events; "/<account id>" if unset.'
    )
    max_body_bytes: int = Field(1 << 20, ge=1024, description="A larger request is refused.")

    @field_validator("secret")
    @classmethod
    def _hard_to_guess(cls, secret: SecretStr) -> SecretStr:
        if len(signing_key(secret.get_secret_value())) < 16:
            raise ValueError("is too short to be safe; make one with `openssl rand -hex 32`")
        return secret

    @field_validator("reply_url")
    @classmethod
    def _is_http(cls, url: SecretStr) -> SecretStr:
        text = url.get_secret_value()
        with suppress(ValueError):  # its words may quote a password
            parts = urlsplit(text)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and text.isprintable():
                return url
        raise ValueError("should be a URL on one line, such as https://host:8080/path")


class Webhook(Channel):
    """Any system that can sign a POST and take one."""

    name = "webhook"
    limits = Limits(text=100_000, caption=100_000, album=10, upload_bytes=10_000_000)
    settings: WebhookSettings
    _inbox: Inbox | None = None
    _outage_reported = False

    async def open(self) -> None:
        from ._outbound import Replies  # aiohttp is slow to import

        settings = self.settings
        self._replies = Replies(
            settings.reply_url.get_secret_value(), settings.secret.get_secret_value(), settings.proxy
        )
        # A replay that this has forgotten is still dropped by the inbox, as a repeat of its message id.
        self._accepted = TTLCache[str, bool](maxsize=50_000, ttl=2 * TOLERANCE_SECONDS)
        self._failing_chats = TTLCache[str, bool](maxsize=2, ttl=_RETRY_SECONDS)  # since the last delivery

    async def close(self) -> None:
        await self._replies.close()

    async def receive(self, inbox: Inbox) -> None:
        path = self.settings.route or f"/{self.account_id}"
        async with inbox.route(path, partial(self._handle_request, inbox), max_bytes=self.settings.max_body_bytes):
            inbox.alive()
            self._inbox = inbox
            try:
                await asyncio.Event().wait()
            finally:
                self._inbox = None

    async def send(self, to: Address, part: Part) -> str:
        try:
            message_id = await self._replies.post(to, part)
        except Unavailable as error:
            self._report_outage(str(error))
            raise
        except ConnectionError as error:
            if not self._is_outage(to.chat_id, error):
                self._report_outage(None)
                raise
            self._report_outage(str(error))
            # The outbox waits out only a `NotSent`, which claims that the reply did not arrive. That claim is harmless
            # once an earlier attempt has marked the part as perhaps sent, since the mark stays.
            if part.maybe_sent_since:
                raise NotSent(f"{error}, and no other reply gets through") from None
            raise
        except Rejected:
            self._report_outage(None)
            raise
        self._failing_chats.clear()
        self._report_outage(None)
        return message_id

    send_buttons = send_files = send

    def _is_outage(self, chat_id: str, error: ConnectionError) -> bool:
        """Note the failure, and tell an outage from a reply that the receiver cannot handle.

        A receiver that answers 500 is running, so it takes a second chat to show that the reply is not at fault.
        """
        failed_before = chat_id in self._failing_chats
        self._failing_chats[chat_id] = True
        return len(self._failing_chats) > 1 or (failed_before and isinstance(error, NoAnswer))

    def _report_outage(self, problem: str | None) -> None:
        """Show the problem as the account's health. `None` ends an outage."""
        if self._inbox and problem:
            self._inbox.trouble(f"replies are waiting: {problem}")
        elif self._inbox and self._outage_reported:
            self._inbox.alive()
        self._outage_reported = problem is not None

    async def _handle_request(self, inbox: Inbox, request: HttpRequest) -> HttpResponse:
        try:
            signature = verify(self.settings.secret.get_secret_value(), request.headers, request.body)
        except ValueError as error:
            return HttpResponse(401, str(error))
        if signature in self._accepted:
            return HttpResponse(409, "This request has already been accepted.")
        try:
            event = read_event(request.body)
        except InvalidEvent as error:
            inbox.set_aside("a signed request held a malformed event")
            return HttpResponse(400, str(error))
        if malformed := await inbox.put(event):
            return HttpResponse(400, str(malformed[0]))
        self._accepted[signature] = True
        return HttpResponse(202, "Accepted.")
