"""What Discord tells about a sender and a chat, beyond what every platform does."""

from chatspan.sdk import ChatFields, SenderFields


class DiscordSender(SenderFields, key="discord"):
    """The fields about membership are unset in a DM. `locale` comes only with commands and presses."""

    global_name: str | None = None
    nickname: str | None = None
    roles: tuple[str, ...] = ()
    guild_id: str | None = None
    joined_at: str | None = None
    locale: str | None = None
    is_webhook: bool = False


class DiscordChat(ChatFields, key="discord"):
    """All unset in a DM. `guild` is Discord's word for a server."""

    guild_id: str | None = None
    guild_name: str | None = None
    category_id: str | None = None
    topic: str | None = None
    nsfw: bool = False
    thread_name: str | None = None
    private_thread: bool = False
