"""A check for each optional ability. One that is claimed cannot be skipped."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from chatspan import sdk
from chatspan.sdk import Address, AttachmentUnavailable, File, Key, MenuEntry, Rejected

from ._driver import Extras, NotApplicable
from ._trial import Trial, part, require

Check = Callable[[Trial], Awaitable[None]]
AbilityCheck = Callable[[Trial, Any, Address], Awaitable[None]]


def _of(ability: type) -> Callable[[AbilityCheck], Check]:
    methods = [name for name in vars(ability) if not name.startswith("_")]

    def decorate(check: AbilityCheck) -> Check:
        @wraps(check)
        async def if_claimed(trial: Trial) -> None:
            missing = [name for name in methods if not hasattr(trial.channel, name)]
            if missing == methods:
                raise NotApplicable(f"the adapter does not claim {ability.__name__}")
            require(not missing, f"{ability.__name__} is not used until the adapter also has {missing}.")
            to = await trial.begin()
            try:
                await check(trial, trial.channel, to)
            except NotApplicable as gap:
                raise AssertionError(f"The adapter claims {ability.__name__}, but {gap}. Add it.") from None

        return if_claimed

    return decorate


async def _shows(trial: Trial, condition: Callable[[Extras], object], method: str) -> None:
    async def holds() -> object:
        return condition(await trial.driver.extras())

    await trial.until(holds, f"`{method}` returned, and the driver's `extras` do not show its effect.")


async def _fails(call: Awaitable[object], expected: type[Exception], case: str) -> None:
    try:
        await call
    except expected:
        return
    raise AssertionError(f"{case} must raise {expected.__name__}.")


async def _twice(call: Callable[[], Awaitable[object]], method: str) -> None:
    await call()
    try:
        await call()
    except Rejected as error:
        raise AssertionError(f"Repeating `{method}` must succeed, but it raised {error!r}.") from None


@_of(sdk.Connects)
async def opens_and_closes(trial: Trial, channel: sdk.Connects, to: Address) -> None:
    await trial.stop()
    await trial.open()
    await trial.stop()


@_of(sdk.Edits)
async def edits(trial: Trial, channel: sdk.Edits, to: Address) -> None:
    id = await trial.channel.send(to, part("before"))
    await _twice(lambda: channel.edit(to, id, part("after")), "edit")
    await trial.sees("after", "`edit` returned, and the message did not change.")
    require(len(await trial.driver.shown()) == 1, "`edit` must change the message, not send another.")
    await _twice(lambda: channel.delete(to, id), "delete")
    require(not await trial.driver.shown(), "`delete` returned, and the message is still shown.")
    await _fails(channel.edit(to, id, part("gone")), Rejected, "Editing a deleted message")


@_of(sdk.Drafts)
async def drafts(trial: Trial, channel: sdk.Drafts, to: Address) -> None:
    await channel.draft(to, 2**31 - 1, part("so far"))
    await _shows(trial, lambda extras: extras.draft == "so far", "draft")
    require(not await trial.driver.shown(), "A draft must not be a message. Stream with `Edits` instead.")


@_of(sdk.Typing)
async def typing(trial: Trial, channel: sdk.Typing, to: Address) -> None:
    await channel.typing(to)
    await _shows(trial, lambda extras: extras.typing, "typing")


@_of(sdk.Reactions)
async def reactions(trial: Trial, channel: sdk.Reactions, to: Address) -> None:
    await _twice(lambda: channel.react(to, trial.inbox.events[0].message_id, "👍"), "react")
    await _shows(trial, lambda extras: "👍" in extras.reactions, "react")


@_of(sdk.Pins)
async def pins(trial: Trial, channel: sdk.Pins, to: Address) -> None:
    id = await trial.channel.send(to, part("keep this"))
    await channel.pin(to, id)
    await _shows(trial, lambda extras: id in extras.pinned, "pin")


@_of(sdk.Buttons)
async def buttons(trial: Trial, channel: sdk.Buttons, to: Address) -> None:
    token, events = "t" * 63, trial.inbox.events
    id = await channel.send_buttons(to, part("choose", keys=((Key("No", "other"), Key("Yes", token)),)))
    await trial.sees("choose", "`send_buttons` returned, and its text was not shown.")
    for _ in range(2):
        await trial.driver.press(id, "Yes")
    await trial.until(
        lambda: len({e.event_id for e in events if (e.kind, e.content) == ("action", token)}) == 2,
        "Put each press as an `action` event, with the token as `content` and an `event_id` of its own.",
    )
    require(events[-1].sender.id == events[0].sender.id, "The sender of a press is whoever pressed.")


@_of(sdk.Uploads)
async def uploads(trial: Trial, channel: sdk.Uploads, to: Address) -> None:
    data = bytes(range(256))
    file = File("document", "every byte.bin", "application/octet-stream", data)
    require(await channel.send_files(to, part("", files=(file,))), "`send_files` must return a message id.")
    await _shows(trial, lambda extras: data in extras.files, "send_files")


@_of(sdk.Downloads)
async def downloads(trial: Trial, channel: sdk.Downloads, to: Address) -> None:
    data = bytes(range(256))
    await trial.driver.attach(data)
    event = await trial.event(lambda event: event.attachments, "A file was sent, and no attachment was put.")
    await trial.stop()
    await trial.start()
    restarted: Any = trial.channel
    file = event.attachments[0]
    require(await restarted.download(file, 256) == data, "After a restart, `download` gave other bytes.")
    await _fails(restarted.download(file, 255), AttachmentUnavailable, "A download past `max_bytes`")


@_of(sdk.Threads)
async def threads(trial: Trial, channel: sdk.Threads, to: Address) -> None:
    group = trial.address(await trial.hear("in a group", trial.driver.say_in_group))
    id = await channel.create_thread(group, "a long title " * 40)
    await _shows(trial, lambda extras: id in extras.threads, "create_thread")
    await trial.channel.send(group.replace(thread_id=id), part("in the thread"))


@_of(sdk.Menus)
async def menus(trial: Trial, channel: sdk.Menus, to: Address) -> None:
    await channel.set_commands([MenuEntry("old", "Goes away.")])
    await channel.set_commands([MenuEntry("n" * 32, "d" * 100)])
    await _shows(trial, lambda extras: list(extras.commands) == ["n" * 32], "set_commands")


@_of(sdk.Checks)
async def checks_itself(trial: Trial, channel: sdk.Checks, to: Address) -> None:
    faults = [finding.message for finding in await channel.check() if finding.level == "fault"]
    require(not faults, f"`check` found faults in a working account: {faults}")
    require(not await trial.driver.shown(), "`check` must send no message.")
    await trial.hear("after the check")


CHECKS = (
    opens_and_closes,
    edits,
    drafts,
    typing,
    reactions,
    pins,
    buttons,
    uploads,
    downloads,
    threads,
    menus,
    checks_itself,
)
