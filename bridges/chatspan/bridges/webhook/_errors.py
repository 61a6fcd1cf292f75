"""The failures that point to an outage. To the gateway each is its base class."""

from chatspan.sdk import NotSent


class Unavailable(NotSent):
    """The receiver is down, and certainly did not get the reply."""


class NoAnswer(ConnectionError):
    """Nothing came from the receiver itself, as in an outage. The reply may still have reached it."""
