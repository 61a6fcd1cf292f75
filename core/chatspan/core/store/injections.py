"""The injections table as a queue, for the operator and the metrics. The plugins' layer fills and empties it."""

from .queues import QueueTable

# A retry lifts an expiry that has passed, or the injection would be discarded before any turn saw it.
QUEUE = QueueTable(
    name="injections",
    place="session_key",
    reason="CASE WHEN state = 'dead' THEN 'the turns that it entered were blocked' END",
    content="text",
    on_retry="blocked_turns = 0, expires_at = CASE WHEN expires_at > ? THEN expires_at END",
    on_drop="text = NULL",
)
