"""The inbox table: every event and task, from the commit that accepts it to the tombstone that remembers it.

| Column | Holds |
|---|---|
| `state` | `open` until it has an outcome; then `done`, with its body removed, or `dead`, with its body kept. |
| `holder` | The process that has the row in memory, or '' while it is there for any process to claim. |
| `claims` | How many processes have taken it. More than one means that an earlier one died or stopped with it. |
| `attempt` | How many times its handling has begun. A row that only waited through a crash is not counted. |
| `event_id` | With the account and chat it is unique, which is how a repeated event is known. |

A task has no account. Its `chat_id` is its session's key, so that its `event_id` is unique within that session.

Import all of it from here. `queue` has the way of a row, `shared` what several nodes need, and `reads` what an
operator asks.
"""

from .queue import (
    TOPIC,
    ClaimedRow,
    Task,
    add_event,
    add_task,
    claim_all,
    delete_finished,
    discard,
    exists,
    finish,
    has_unclaimed,
    is_open,
    latest_id,
    oldest_unfinished_id,
    read,
    reset_attempts,
    set_attempt,
    spans_before,
    unfinished_in,
    unfinished_sessions,
)
from .reads import (
    QUEUE,
    Ahead,
    EventIds,
    EventRow,
    TaskRow,
    account_ids,
    ahead_of,
    count_between,
    find,
    in_chat,
    recent_events,
    recent_of_message,
    recent_of_session,
    sample_ids,
    traces_between,
    unfinished_tasks,
    with_event_id,
    with_event_id_in_any_chat,
)
from .shared import (
    LATEST_ID,
    LEASE_HAS_OPEN_ROWS,
    OPEN_ELSEWHERE,
    UNLEASED_SESSIONS,
    claim_leased,
    open_by_account,
    release_all,
)

__all__ = [
    "LATEST_ID",
    "LEASE_HAS_OPEN_ROWS",
    "OPEN_ELSEWHERE",
    "QUEUE",
    "TOPIC",
    "UNLEASED_SESSIONS",
    "Ahead",
    "ClaimedRow",
    "EventIds",
    "EventRow",
    "Task",
    "TaskRow",
    "account_ids",
    "add_event",
    "add_task",
    "ahead_of",
    "claim_all",
    "claim_leased",
    "count_between",
    "delete_finished",
    "discard",
    "exists",
    "find",
    "finish",
    "has_unclaimed",
    "in_chat",
    "is_open",
    "latest_id",
    "oldest_unfinished_id",
    "open_by_account",
    "read",
    "recent_events",
    "recent_of_message",
    "recent_of_session",
    "release_all",
    "reset_attempts",
    "sample_ids",
    "set_attempt",
    "spans_before",
    "traces_between",
    "unfinished_in",
    "unfinished_sessions",
    "unfinished_tasks",
    "with_event_id",
    "with_event_id_in_any_chat",
]
