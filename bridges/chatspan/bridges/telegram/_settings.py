"""The keys of a Telegram account."""

import re
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from chatspan.sdk import BaseUrl, ChannelSettings, Secret, net

_PLACEHOLDER_USERS = {"1087968824", "136817688", "777000"}


class TelegramSettings(ChannelSettings):
    token: Secret = Field(description="The bot's token, from @BotFather.")
    api_url: BaseUrl = Field("https://api.telegram.org", description="The Bot API, which may be your own server.")
    proxy: net.ProxyUrl = Field(None, description="An HTTP or SOCKS proxy for all of the account's traffic.")
    link_previews: bool = Field(False, description="Let Telegram fetch a link in a reply and show a card.")
    poll_seconds: int = Field(25, ge=1, le=50, description="How long Telegram may hold a poll open.")
    timeout_seconds: float = Field(30, gt=0, le=110, description="How long to wait for any other answer.")
    webhook_url: BaseUrl | None = Field(None, description="Receive at this public URL, and do not poll.")
    webhook_secret: Secret | None = Field(None, description="Derived from the token if unset.")
    delete_webhook: bool = Field(False, description="When polling, remove a webhook that another program set.")

    @field_validator("token")
    @classmethod
    def _is_a_token(cls, token: SecretStr) -> SecretStr:
        if not re.fullmatch(r"\d+:[\w-]+", token.get_secret_value(), re.ASCII):
            raise ValueError("is not a bot token; copy the whole of it from @BotFather, such as 123456:ABC-def")
        return token

    @field_validator("webhook_url")
    @classmethod
    def _has_a_plain_path(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"[\w./~-]*", urlsplit(url).path, re.ASCII):
            raise ValueError("should have a plain path, such as https://bot.example/telegram")
        return url

    @field_validator("webhook_secret")
    @classmethod
    def _fits_a_header(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret and not re.fullmatch(r"[\w-]{1,256}", secret.get_secret_value(), re.ASCII):
            raise ValueError("should be 1 to 256 letters, digits, - and _")
        return secret or None

    @field_validator("owners", "allow_senders", "allow_chats")
    @classmethod
    def _are_permanent_ids(cls, ids: tuple[str, ...]) -> tuple[str, ...]:
        for one in ids:
            if one in _PLACEHOLDER_USERS:
                raise ValueError(f"{one} stands for every anonymous sender on Telegram; list the chat's own id")
            if not re.fullmatch(r"-?[0-9]+", one):
                raise ValueError("takes numeric ids, since a username can change hands; /whoami shows them")
        return ids
