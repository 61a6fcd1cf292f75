"""What Telegram tells of a sender and a chat, beyond the common fields."""

from chatspan.sdk import ChatFields, SenderFields


class TelegramSender(SenderFields, key="telegram"):
    language: str | None = None
    """The IETF tag of the user's app, such as "pt-br"."""
    is_premium: bool = False
    is_chat: bool = False
    """An anonymous admin, or someone writing as a channel. The sender's id is then that chat's."""


class TelegramChat(ChatFields, key="telegram"):
    type: str
    """One of "private", "group", "supergroup" and "channel"."""
    username: str | None = None
    is_forum: bool = False
