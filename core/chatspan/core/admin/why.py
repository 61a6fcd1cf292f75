"""An event's whole way, from the access check to the last delivery attempt."""

import msgspec

from chatspan.core.base.readable import ago
from chatspan.core.base.trace import Step, Trace
from chatspan.core.store import Row, Store

from . import Limit, approvals, events, row_id, steps_of, unfinished
from .causes import RETRY, Tone, meaning, tone_of_step
from .health import nodes

_MAX_REPLIES = 50

# The table is of fixed size.
_REFUSALS = "SELECT slot, at, account_id, chat_id, sender_id, message_id, reason FROM refusals"
_EVENT = """SELECT stored_at, account_id, chat_id, message_id, session_key, state, outcome, trace
    FROM inbox WHERE id = ?"""
_REPLY = "SELECT stored_at, account_id, chat_id, state, error, trace FROM outbox WHERE id = ?"
_EVENTS_AHEAD = f"SELECT count(*), min(id) FROM inbox WHERE {unfinished('open')} AND id < ? AND session_key = ?"
_FIRST_IN_LANE = f"""SELECT id, error FROM outbox
    WHERE {unfinished("open")} AND account_id = ? AND chat_id = ? ORDER BY id LIMIT 1"""


class Span(msgspec.Struct):
    start_ms: float
    duration_ms: float
    kind: str
    """A hook's name, or such as "access", "model", "tool" and "send"."""
    name: str
    verdict: str
    tone: Tone
    span_id: str | None = None


class Story(msgspec.Struct):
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
        self.outcome, self.tone, self.advice = outcome, tone, advice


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
    if not (target := (target or "").strip()):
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
    if story is None and (rows := await store.query(_REPLY, number)):
        story = Story(id=id, at=rows[0][0] or 0, account_id=rows[0][1], chat_id=rows[0][2], outcome="reply")
        await _follow_replies(store, story, [(0, number)])
    return story


def _refused(row: Row) -> Story:
    slot, at, account, chat, sender, message, reason = row
    story = Story(f"refusal-{slot}", at, account, chat, message, sender)
    story.conclude(reason, *meaning(reason, "quiet"))
    story.steps.append(Span(0, 0, "access", "", "refused", story.tone))
    return story


async def _event(store: Store, id: int) -> Story | None:
    if not (rows := await store.query(_EVENT, id)):
        return None
    at, account, chat, message, session_key, state, outcome, trace = rows[0]
    story = Story(str(id), at or 0, account, chat, message, None, session_key, Trace(id).trace_id)
    if account:
        story.steps.append(Span(0, 0, "access", "", "admitted", "good"))
    if state == "open":
        _add_steps(story, await _explain_wait(store, story, id), 0)
        return story

    story.conclude(outcome, *meaning(outcome, "good"))
    if state == "dead":
        story.tone, story.advice = "bad", f"{story.advice} {RETRY.format(id=id)}".strip()
    steps = steps_of(trace)
    replies = _add_steps(story, steps, 0)
    for _, _, kind, name, verdict, _ in steps:
        # The turn that answered it is in the trace of the event that it was merged with.
        if (kind, name) == ("inbox", "merged") and (rows := await store.query(_EVENT, row_id(verdict))):
            offset = ((rows[0][0] or 0) - story.at) * 1000
            replies += _add_steps(story, steps_of(rows[0][-1]), offset)
    await _follow_replies(store, story, replies)
    return story


async def _explain_wait(store: Store, story: Story, id: int) -> list[Step]:
    """Say what an open event waits for, and give its steps so far if its gateway has reported them."""
    live = [node for node in await nodes(store) if node.is_live]
    ((ahead, first),) = await store.query(_EVENTS_AHEAD, id, story.session_key)
    pending = await approvals.pending(store)
    if approval := next((each for each in pending if each.session_key == story.session_key), None):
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


async def _follow_replies(store: Store, story: Story, replies: list[tuple[float, int]]) -> None:
    """Add their delivery attempts. The first that has not arrived decides how the story ends."""
    undelivered = False
    for index, (offset, id) in enumerate(replies):  # a retried reply adds the one that took its place
        if index >= _MAX_REPLIES or not (rows := await store.query(_REPLY, id)):
            continue
        _, account, chat, state, error, trace = rows[0]
        steps = steps_of(trace)
        replies += _add_steps(story, steps, offset)
        if undelivered:
            continue
        if state == "open":
            ((first, error),) = await store.query(_FIRST_IN_LANE, account, chat) or [(id, error)]
            behind = "" if first == id else f" behind reply {first}"
            story.conclude(
                f"{story.outcome}, but not yet delivered{behind}{f': {error}' if error else ''}",
                "waiting",
                "It is stored, and is sent as soon as the platform and the pace allow, while a gateway runs.",
            )
        elif error:
            advice = f"{story.advice} {RETRY.format(id=id) if state == 'dead' else ''}"
            story.conclude(f"{story.outcome}, but not delivered: {error}", "bad", advice.strip())
        elif story.outcome.startswith("refused_by") and any(kind == "outbox" for _, _, kind, *_ in steps):
            story.conclude("answered, once its held reply was retried", "good")
        undelivered = state == "open" or bool(error)
    story.steps.sort(key=lambda step: step.start_ms)


def _add_steps(story: Story, steps: list[Step], offset_ms: float) -> list[tuple[float, int]]:
    """Returns when each reply among them was stored, and its id."""
    replies = []
    for start, took, kind, name, verdict, span_id in steps:
        start_ms, tone = max(0, offset_ms + start / 1000), tone_of_step(kind, name, verdict)
        story.steps.append(Span(start_ms, took / 1000, kind, name, verdict, tone, span_id))
        if kind == "outbox":
            replies.append((start_ms, row_id(verdict)))
    return replies
