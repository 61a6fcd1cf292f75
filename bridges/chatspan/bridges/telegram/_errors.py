"""The refusals that the bridge itself acts on. To the gateway each is its base class."""

from chatspan.sdk import NotSent, Rejected


class TokenRefused(NotSent):
    """Replies stay in the outbox until the operator has mended the token."""


class PollConflict(NotSent):
    """Another poller, or a webhook, takes the updates."""


class ChatMoved(NotSent):
    def __init__(self, new_id: int) -> None:
        super().__init__(f"the group is now the supergroup {new_id}")
        self.new_id = new_id


class Unsupported(Rejected):
    def __init__(self, method: str) -> None:
        super().__init__(f"this Bot API server has no method {method}")


class BadRequest(Rejected):
    def says(self, *phrases: str) -> bool:
        return any(phrase in str(self).lower() for phrase in phrases)
