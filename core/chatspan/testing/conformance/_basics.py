"""What every adapter owes the gateway."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from pydantic import BaseModel, SecretStr

from chatspan.sdk import InboundEvent, NotSent, Rejected, markdown

from ._driver import NotApplicable, Refusal
from ._trial import QUIET_SECONDS, Trial, part, require

_UNICODE = "naïve e\u0301 日本語 שלום 👩🏽\u200d💻 🇯🇵 𝕏 a&b"


def _identity(event: InboundEvent) -> tuple[str, str]:
    return event.chat.id, event.event_id or event.message_id


async def ids_are_stable_and_distinct(trial: Trial) -> None:
    to = await trial.begin()
    await trial.hear("hello again")
    await trial.stop()
    await trial.start()
    await trial.hear("after a restart")
    events = list({event.content: event for event in trial.inbox.events}.values())
    require(
        len(set(map(_identity, events))) == len(events),
        "Two messages have one id, so the second would be dropped. Keep ids unique, also across restarts.",
    )
    require(
        len({(event.sender.id, event.chat.id, event.chat.kind) for event in events}) == 1,
        "One user in one chat was given different ids. Use the platform's permanent ids.",
    )
    require(events[0].chat.kind == "direct", 'A chat with one user must have the kind "direct".')
    sent = [await trial.channel.send(to, part(text)) for text in ("one", "two")]
    require(
        all(isinstance(id, str) and id for id in sent) and sent[0] != sent[1],
        f"`send` must return each message's own id as a string, but returned {sent}.",
    )


async def messages_keep_their_order(trial: Trial) -> None:
    await trial.begin()
    said = [f"number {number}" for number in range(5)]
    for text in said[:-1]:
        await trial.driver.say(text)
    await trial.hear(said[-1])
    heard = list(dict.fromkeys(event.content for event in trial.inbox.events))[1:]
    require(heard == said, f"Put a chat's events in the order in which they were written, not as {heard}.")


async def groups_are_told_from_direct_chats(trial: Trial) -> None:
    direct = await trial.begin()
    event = await trial.hear("in a group", trial.driver.say_in_group)
    require(
        event.chat.kind != "direct" and event.chat.id != direct.chat_id,
        'A group needs an id of its own, and the kind "group" or "channel": access rules depend on it.',
    )
    require(event.addressed, "Set `addressed=True` on a group message that mentions the bot.")


async def _crash_during_put(trial: Trial) -> tuple[InboundEvent, InboundEvent]:
    if not trial.driver.redelivers:
        raise NotApplicable("the platform does not redeliver")
    await trial.begin()
    trial.inbox.holding = True
    await trial.driver.say("in flight")

    def in_flight(event: InboundEvent) -> bool:
        return event.content == "in flight"

    await trial.until(lambda: any(map(in_flight, trial.inbox.held)), "A second message was never put.")
    await asyncio.sleep(QUIET_SECONDS)
    await trial.stop()
    await trial.start()
    again = await trial.event(
        in_flight,
        "A message was lost in a crash before its commit. Acknowledge it, or move the cursor past it, "
        "only after `await inbox.put(...)` has returned.",
    )
    return next(filter(in_flight, trial.inbox.held)), again


async def acknowledges_only_after_put(trial: Trial) -> None:
    await _crash_during_put(trial)


async def redelivery_keeps_its_ids(trial: Trial) -> None:
    first, again = await _crash_during_put(trial)
    require(
        _identity(first) == _identity(again),
        "A redelivered message came with a new id, and would be answered twice. Use the platform's id.",
    )
    await trial.stop()
    await trial.driver.say("while away")
    await trial.start()
    await trial.event(
        lambda event: event.content == "while away",
        "A message written while the bot was down never came. Do not skip the backlog when connecting.",
    )


async def own_messages_are_left_out(trial: Trial) -> None:
    to = await trial.begin()
    await trial.channel.send(to, part("from the bot"))
    await trial.sees("from the bot", "A sent message was not shown to the user.")
    await trial.hear("from the user")
    require(
        not any("from the bot" in event.content for event in trial.inbox.events),
        "The bot's own message was put, so it would answer itself. Leave those out in `receive`, "
        "or call `inbox.alive(bot_id=...)` first.",
    )


async def unicode_survives(trial: Trial) -> None:
    to = await trial.begin()
    await trial.hear(_UNICODE)
    await trial.channel.send(to, part(_UNICODE))
    await trial.sees(_UNICODE, f"{_UNICODE!r} was sent, and did not arrive unchanged.")


async def line_breaks_stay_text(trial: Trial) -> None:
    to = await trial.begin()
    text = "first\nQUIT :second\n\nthird"
    await trial.channel.send(to, part(text))
    await trial.sees(text, "A message of several lines did not arrive whole. A line break is only text.")


async def a_full_part_arrives_whole(trial: Trial) -> None:
    to, limits = await trial.begin(), trial.channel.limits
    for letter in "x", "語", "😀":
        tree = markdown.literal(letter * min(limits.text, 200_000))
        full = markdown.split(tree, limits.text, unit=limits.unit, markup=limits.markup)[0].text
        advice = f"{len(full)} times {letter!r} fits {limits}, but did not arrive whole. Lower `text`, or set `unit`."
        try:
            await trial.channel.send(to, part(full))
        except Rejected as error:
            raise AssertionError(f"{advice} It was rejected: {error}") from None
        await trial.sees(full, advice)


async def _refused(trial: Trial, how: Refusal) -> Exception | None:
    to = await trial.begin()
    await trial.driver.refuse(how)
    try:
        await asyncio.wait_for(trial.channel.send(to, part("refused")), trial.driver.patience)
    except Exception as error:
        return error
    return None


async def a_rate_limit_is_not_sent(trial: Trial) -> None:
    error = await _refused(trial, "busy")
    require(
        isinstance(error, NotSent) and 6 <= (error.retry_after or 0) <= 8,
        f"Asked to wait 7 s, `send` must raise NotSent(retry_after=7) and not retry. It raised {error!r}.",
    )


async def a_refusal_is_rejected(trial: Trial) -> None:
    error = await _refused(trial, "forbidden")
    require(isinstance(error, Rejected), f"Refused for good, `send` must raise Rejected. It raised {error!r}.")


async def a_lost_answer_is_unknown(trial: Trial) -> None:
    error = await _refused(trial, "lost")
    require(
        error and not isinstance(error, NotSent | Rejected),
        "When the answer to a send is lost, the message may have arrived: `send` must not retry, and must "
        f"raise something other than NotSent or Rejected. It raised {error!r}.",
    )


async def sends_before_receiving(trial: Trial) -> None:
    to = await trial.begin()
    await trial.stop()
    await trial.open()
    try:
        await trial.channel.send(to, part("left in the outbox"))
    except NotSent:
        return
    except Exception as error:
        advice = f"After a restart `send` may run before `receive`. Send, or raise NotSent, not {error!r}."
        raise AssertionError(advice) from error
    await trial.sees("left in the outbox", "Before `receive` had run, `send` returned but nothing arrived.")


async def reconnects(trial: Trial) -> None:
    to = await trial.begin()
    await trial.driver.disconnect()
    await trial.ready()
    await trial.hear("after the cut")
    await trial.channel.send(to, part("still here"))
    await trial.sees("still here", "After reconnecting, a sent message did not arrive.")


async def stops_when_cancelled(trial: Trial) -> None:
    await trial.begin()
    await trial.stop()
    await trial.driver.say("too late")
    await asyncio.sleep(QUIET_SECONDS)
    require(
        all(event.content != "too late" for event in trial.inbox.events),
        "An event was put after `receive` was cancelled. End its tasks and connections in a `finally`.",
    )


async def events_hold_no_secrets(trial: Trial) -> None:
    await trial.begin()
    with suppress(NotApplicable):
        await trial.driver.attach(b"a file")
        await trial.event(lambda event: event.attachments, "The user sent a file, and no attachment was put.")
    inbox = trial.inbox
    kept = {"an event": inbox.events, "`remember`": inbox.stored, "a cursor or note": inbox.notes}
    for setting, secret in _secrets(trial.channel.settings, "settings"):
        for place, values in kept.items():
            require(
                msgspec.json.encode(secret)[1:-1] not in msgspec.json.encode(values),
                f"The secret `{setting}` is in {place}, which is stored and shown to plugins. "
                "Keep a handle there, and add the secret only when making a request.",
            )


def _secrets(value: object, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, BaseModel | dict):
        for key, inner in dict(value).items():
            yield from _secrets(inner, f"{name}.{key}")
    elif isinstance(value, SecretStr) and value:
        yield name, value.get_secret_value()
    elif isinstance(value, str) and value and name.endswith(("token", "secret", "password", "api_key")):
        raise AssertionError(f"Annotate `{name}` as `Secret`, so that the gateway keeps it out of logs.")


CHECKS = (
    ids_are_stable_and_distinct,
    messages_keep_their_order,
    groups_are_told_from_direct_chats,
    acknowledges_only_after_put,
    redelivery_keeps_its_ids,
    own_messages_are_left_out,
    unicode_survives,
    line_breaks_stay_text,
    a_full_part_arrives_whole,
    a_rate_limit_is_not_sent,
    a_refusal_is_rejected,
    a_lost_answer_is_unknown,
    sends_before_receiving,
    reconnects,
    stops_when_cancelled,
    events_hold_no_secrets,
)
