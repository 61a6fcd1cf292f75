"""Errors, shaped by what the gateway does next.

SettingsError         a setting, plugin or adapter is wrong: the start stops
NotSent               the send certainly did not arrive: it is retried
Rejected              the platform will never take it: it becomes a dead letter
  MarkupRejected      ...but may take the same text plain
ChannelFatal          the account cannot work until the operator acts: it is stopped
InvalidEvent          `inbox.put` was given a malformed event
AttachmentUnavailable the file is too large, gone or out of reach
"""


class SettingsError(Exception):
    """The message names what is wrong and how to fix it. It is shown without a traceback."""


class NotSent(Exception):
    """The request certainly had no effect. `retry_after` is the wait, in seconds, that the platform asked for."""

    def __init__(self, reason: str = "not sent", *, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Rejected(Exception):
    """The platform refused for good. The message tells the operator why."""


class MarkupRejected(Rejected):
    """The platform refused the formatting."""


class ChannelFatal(Exception):
    """Raised from `receive` when reconnecting cannot help. The message names the setting and the fix."""


class InvalidEvent(ValueError):
    """The message names the field."""


class AttachmentUnavailable(Exception):
    """The message is the reason, in words fit for the model to read."""
