"""The keys of a Discord account."""

from pydantic import Field, SecretStr, field_validator

from chatspan.sdk import BaseUrl, ChannelSettings, Secret, net


class DiscordSettings(ChannelSettings):
    token: Secret = Field(description="The bot's token, from the developer portal's Bot page.")
    api_url: BaseUrl = Field("https://discord.com/api/v10", description="The REST API.")
    gateway_url: BaseUrl = Field("wss://gateway.discord.gg", description="The gateway socket.")
    cdn_url: BaseUrl = Field("https://media.discordapp.net", description="Where stickers are downloaded.")
    proxy: net.ProxyUrl = Field(None, description="An HTTP or SOCKS proxy for all of the account's traffic.")
    message_content: bool | None = Field(
        None, description="Ask for the Message Content intent. If unset, it is asked for when the portal allows it."
    )
    auto_thread: bool = Field(False, description="Answer a message in a text channel in a new thread.")
    link_previews: bool = Field(False, description="Let Discord fetch a link in a reply and show a card.")
    shards: int | None = Field(None, ge=1, description="Gateway connections; one until Discord wants more.")
    catch_up_hours: float = Field(24, ge=0, description="How far back to fetch missed messages; 0 is off.")
    catch_up_messages: int = Field(1000, ge=100, description="The most missed messages fetched per channel.")
    catch_up_chats: int = Field(
        2000, ge=1, description="How many DMs and archived threads are searched, the latest used first."
    )
    login_interval: float = Field(
        120, ge=0, description="Seconds between new sessions once 20 quick ones are used up; 0 is no wait."
    )
    max_upload_mb: float = Field(10, gt=0, description="The most MiB of files in one message.")

    @field_validator("token")
    @classmethod
    def _bare_token(cls, token: SecretStr) -> SecretStr:
        text = token.get_secret_value().removeprefix("Bot ")
        if not (text and text.isascii() and text.isprintable()) or " " in text:
            raise ValueError("is not a bot token; copy it again from the developer portal's Bot page")
        return SecretStr(text)

    @property
    def content_needed_by(self) -> str | None:
        """The setting that cannot work without the Message Content intent."""
        if self.message_content is not None:
            return "message_content = true" if self.message_content else None
        if not self.require_mention or any(rule.require_mention is False for rule in self.rules.values()):
            return "require_mention = false"
        return "auto_thread = true" if self.auto_thread else None
