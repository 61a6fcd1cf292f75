"""An event's whole way, from the access check to the last delivery attempt."""

import msgspec

from chatspan.core.admin.times import ago
from chatspan.core.base.outcomes import Code
from chatspan.core.base.trace import Step, Trace
from chatspan.core.store import Row, Store, inbox, outbox
from chatspan.core.telemetry.causes import Tone, meaning, tone_of_step

from . import Limit, approvals, events, row_id, steps_of
from .health import nodes

NOTHING_FOUND = (
    "No such event has reached chatspan, or it is older than limits.retention_days. If the ids are right and a message "
    "was sent, the platform did not pass it on: `chatspan doctor` checks for privacy mode, a missing intent and a "
    "leftover webhook."
)
_RETRY = "It is a dead letter: `chatspan outbox retry {id}` tries again."
_MAX_REPLIES = 50

# The table is of fixed size.
_REFUSALS = "SELECT slot, at, account_id, chat_id, sender_id, message_id, reason, code FROM refusals"


class Span(msgspec.Struct):
    """One step of a story, timed from the story's start."""

    start_ms: float
    duration_ms: float
    kind: str
    """A hook's name, or such as "access", "model", "tool" and "send"."""
    name: str
    verdict: str
    tone: Tone
    span_id: str | None = None


class Story(msgspec.Struct):
    """What became of one event, task, refusal or reply."""

    id: str
    at: float
    account_id: str
    chat_id: str | None
    message_id: str | None = None
    sender_id: str | None = None
    """Known only of a refused event."""
    session_key: str | None = None
    trace_id: str | None = None
    outcome: str = ""
    tone: Tone = "good"
    advice: str = ""
    steps: list[Span] = []

    @property
    def total_ms(self) -> float:
        return max((step.start_ms + step.duration_ms for step in self.steps), default=0)

    def conclude(self, outcome: str, tone: Tone, advice: str = "") -> None:
        self.outcome = outcome
        self.tone = tone
        self.advice = advice


async def why(
    store: Store,
    target: str | None = None,
    account: str | None = None,
    chat: str | None = None,
    message: str | None = None,
    limit: Limit = 1,
) -> list[Story]:
    """The newest events that match, newest first.

    `target` is tried as the id of an event or a reply, as a chat, as "account:chat", as a message id,
    and as a session's key.
    """
    target = (target or "").strip()
    if not target:
        return await _matching(store, account, chat, message, limit)
    if story := await _by_id(store, target):
        return [story]
    if chat:
        return await _matching(store, account, chat, target, limit)
    named_account, _, named_chat = target.partition(":")
    return (
        await _matching(store, account, target, message, limit)
        or await _matching(store, named_account, named_chat, message, limit)
        or await _matching(store, account, None, target, limit)
        or await _events(store, await events.of_session(store, target, limit))
    )


async def _matching(
    store: Store, account: str | None, chat: str | None, message: str | None, limit: int
) -> list[Story]:
    stories = [
        story
        for story in map(_refused, await store.query(_REFUSALS))
        if account in (None, story.account_id) and chat in (None, story.chat_id) and message in (None, story.message_id)
    ]
    stories += await _events(store, await events.newest(store, account, chat, message, limit))
    return sorted(stories, key=lambda story: -story.at)[:limit]


async def _events(store: Store, ids: list[int]) -> list[Story]:
    return [story for id in ids if (story := await _event(store, id))]


async def _by_id(store: Store, id: str) -> Story | None:
    if id.startswith("refusal-"):
        rows = await store.query(f"{_REFUSALS} WHERE slot = ?", row_id(id.removeprefix("refusal-")))
        return _refused(rows[0]) if rows else None
    number = row_id(id)
    story = await _event(store, number)
    if story is None and (reply := await outbox.find(store, number)):
        story = Story(id, reply.stored_at or 0, reply.account_id, reply.chat_id, outcome="reply")
        await _follow_replies(store, story, [(0, number)])
    return story


def _refused(row: Row) -> Story:
    slot, at, account, chat, sender, message, reason, code = row
    story = Story(f"refusal-{slot}", at, account, chat, message, sender)
    story.conclude(reason, *meaning(code, "quiet"))
    story.steps.append(Span(0, 0, "access", "", "refused", story.tone))
    return story


async def _event(store: Store, id: int) -> Story | None:
    row = await inbox.find(store, id)
    if row is None:
        return None
    story = Story(
        id=str(id),
        at=row.stored_at or 0,
        account_id=row.account_id,
        chat_id=row.chat_id,
        message_id=row.message_id,
        session_key=row.session_key,
        trace_id=Trace(id).trace_id,
    )
    if row.account_id:  # a task has none, and passes no access check
        story.steps.append(Span(0, 0, "access", "", "admitted", "good"))
    if row.state == "open":
        _add_steps(story, await _explain_wait(store, story, id, row.session_key), 0)
        return story

    story.conclude(row.outcome or "", *meaning(row.outcome_code, "good"))
    if row.state == "dead":
        story.tone = "bad"
        story.advice = f"{story.advice} {_RETRY.format(id=id)}".strip()
    steps = steps_of(row.trace)
    replies = _add_steps(story, steps, 0)
    for _, _, kind, name, verdict, _ in steps:
        # The turn that answered it is in the trace of the event that it was merged with.
        if (kind, name) == ("inbox", "merged") and (answered := await inbox.find(store, row_id(verdict))):
            offset_ms = ((answered.stored_at or 0) - story.at) * 1000
            replies += _add_steps(story, steps_of(answered.trace), offset_ms)
    await _follow_replies(store, story, replies, was_held=row.outcome_code == Code.GUARD_FAILED)
    return story


async def _explain_wait(store: Store, story: Story, id: int, session_key: str) -> list[Step]:
    """Say what an open event waits for, and give its steps so far if its gateway has reported them."""
    live = [node for node in await nodes(store) if node.is_live]
    ahead, first = await inbox.ahead_of(store, id, session_key)
    pending = await approvals.pending(store)
    if approval := next((each for each in pending if each.session_key == session_key), None):
        story.conclude(
            f"waiting for {'a turn, behind ' if ahead else ''}an approval of {approval.tool_name}",
            "waiting",
            f"Run `chatspan approvals approve {approval.id}`, or `deny`. It ends {ago(approval.expires_at)}.",
        )
    elif not live:
        story.conclude("waiting for a gateway", "waiting", "It is stored, and the next start takes it up.")
    elif ahead:
        advice = f"It is behind {ahead} in its session, or answered with them. See `chatspan why {first}`."
        story.conclude("waiting for a turn", "waiting", advice)
    else:
        story.conclude("in progress", "waiting", "A hook, model or tool is at work, or all turns are taken.")
    return next((node.turns[story.id] for node in live if story.id in node.turns), [])


async def _follow_replies(
    store: Store, story: Story, replies: list[tuple[float, int]], *, was_held: bool = False
) -> None:
    """Add their delivery attempts. The first that has not arrived decides how the story ends.

    `was_held` says that a guard failed, which made a dead letter of the reply. When an operator retries that, it is
    dispatched as a new reply, whose id is in its trace. So `replies` grows while this goes through it.
    """
    undelivered = False
    for index, (offset_ms, id) in enumerate(replies):
        if index >= _MAX_REPLIES:
            break
        reply = await outbox.find(store, id)
        if reply is None:
            continue
        successors = _add_steps(story, steps_of(reply.trace), offset_ms)
        replies += successors
        if undelivered:
            continue
        if reply.state == "open":
            first = await outbox.first_waiting(store, reply.account_id, reply.chat_id) or reply
            behind = "" if first.id == id else f" behind reply {first.id}"
            error = f": {first.error}" if first.error else ""
            story.conclude(
                f"{story.outcome}, but not yet delivered{behind}{error}",
                "waiting",
                "It is stored, and is sent as soon as the platform and the pace allow, while a gateway runs.",
            )
        elif reply.error:
            advice = f"{story.advice} {_RETRY.format(id=id)}" if reply.state == "dead" else story.advice
            story.conclude(f"{story.outcome}, but not delivered: {reply.error}", "bad", advice.strip())
        elif was_held and successors:
            story.conclude("answered, once its held reply was retried", "good")
        undelivered = reply.state == "open" or bool(reply.error)
    story.steps.sort(key=lambda step: step.start_ms)


def _add_steps(story: Story, steps: list[Step], offset_ms: float) -> list[tuple[float, int]]:
    """Returns when each reply among them was stored, and its id."""
    replies = []
    for start, took, kind, name, verdict, span_id in steps:
        start_ms = max(0, offset_ms + start / 1000)
        tone = tone_of_step(kind, name, verdict)
        story.steps.append(Span(start_ms, took / 1000, kind, name, verdict, tone, span_id))
        if kind == "outbox":
            replies.append((start_ms, row_id(verdict)))
    return replies
