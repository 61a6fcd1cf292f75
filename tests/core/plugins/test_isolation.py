"""Nothing that a plugin does with cancellation, anyio or context variables reaches beyond its own call."""

import asyncio
import sys
from contextlib import suppress
from contextvars import ContextVar

import anyio
import pytest

from chatspan.sdk import Address, Plugin, hooks
from chatspan.testing.harness import Harness

member = ContextVar("member", default="nobody")


async def echo(turn):
    return turn.prompt


async def forever():
    await asyncio.Event().wait()


async def overrun_after_a_failed_task_group():
    async def fail():
        raise ValueError("a child has failed")

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    await forever()


async def overrun_in_anyio_groups_that_clean_up_slowly():
    async def child():
        try:
            await forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.7)

    async with anyio.create_task_group() as outer:
        outer.start_soon(child)
        async with anyio.create_task_group() as middle:
            middle.start_soon(child)
            async with anyio.create_task_group() as inner:
                inner.start_soon(child)
                await child()


async def ignore_every_cancellation():
    while True:
        with suppress(asyncio.CancelledError):
            await forever()


async def cancel_itself_and_wait():
    asyncio.current_task().cancel()
    await forever()


async def cancel_itself_and_return():
    asyncio.current_task().cancel()


async def leave_a_cancelled_scope_open():
    anyio.CancelScope().__enter__().cancel()


async def exit_after_waiting():
    await asyncio.sleep(0)
    sys.exit(3)


async def raise_a_base_exception():
    raise BaseException("not an Exception")


@pytest.mark.parametrize(
    "misbehave",
    [
        overrun_after_a_failed_task_group,
        overrun_in_anyio_groups_that_clean_up_slowly,
        ignore_every_cancellation,
        cancel_itself_and_wait,
        cancel_itself_and_return,
        leave_a_cancelled_scope_open,
        exit_after_waiting,
        raise_a_base_exception,
    ],
)
async def test_a_handler_harms_neither_the_next_handler_nor_its_chat(misbehave):
    plugin, finished = Plugin("p"), []

    @plugin.on(hooks.message_received, timeout_ms=50, priority=1)
    async def first(event, ctx):
        if event.content == "one":
            await misbehave()

    @plugin.on(hooks.message_received)
    async def second(event, ctx):
        await asyncio.sleep(0.001)
        finished.append(event.content)

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("one") == ["one"]
        assert await bot.say("two") == ["two"]
    assert finished == ["one", "two"]


async def test_a_handler_that_keeps_its_task_cannot_cancel_a_later_one():
    plugin, kept = Plugin("p"), []

    @plugin.on(hooks.message_sending, priority=1)
    async def keep(event, ctx):
        kept.append(asyncio.current_task())

    @plugin.on(hooks.message_sending)
    async def rewrite(event, ctx):
        kept[-1].cancel()
        await asyncio.sleep(0.001)
        return event.replace(content="rewritten")

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hi") == ["rewritten"]


async def test_timeouts_and_task_groups_of_both_libraries_work_in_a_handler():
    plugin = Plugin("p")

    @plugin.on(hooks.message_sending, priority=2)
    async def scope_cancelled_before_the_first_wait(event, ctx):
        with anyio.move_on_after(0) as scope:
            await forever()
        return event.replace(content=f"{event.content} {scope.cancelled_caught}")

    @plugin.on(hooks.message_sending, priority=1)
    async def group_and_thread(event, ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(forever)
            word = await anyio.to_thread.run_sync(str.upper, "thread")
            group.cancel_scope.cancel()
        return event.replace(content=f"{event.content} {word}")

    @plugin.on(hooks.message_sending)
    async def timeout(event, ctx):
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await forever()
        return event.replace(content=f"{event.content} late")

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hi") == ["hi True THREAD late"]


async def test_two_handlers_can_wait_for_one_future():
    plugin, answer, waiting = Plugin("p"), asyncio.get_running_loop().create_future(), asyncio.Barrier(2)

    @plugin.on(hooks.message_sending)
    async def wait(event, ctx):
        return event.replace(content=await answer)

    @plugin.on(hooks.message_received)
    async def meet(event, ctx):
        await waiting.wait()
        if event.content == "two":
            asyncio.get_running_loop().call_later(0.05, answer.set_result, "shared")

    async with Harness(plugin, agent=echo) as bot:
        await bot.put("one", sender="ann")
        assert await bot.say("two", sender="bob") == ["shared", "shared"]


@pytest.mark.parametrize("waits", [False, True])
async def test_a_context_variable_set_for_one_member_is_seen_by_nobody_else(waits):
    plugin, seen = Plugin("p"), []

    @plugin.on(hooks.message_received)
    async def remember(event, ctx):
        seen.append(member.get())
        member.set(ctx.sender_id)
        if waits:
            await ctx.send(Address("test", "log"), "noted")
            assert member.get() == ctx.sender_id
            seen.append("kept")

    @plugin.on(hooks.message_sent)
    async def look(event, ctx):
        seen.append(member.get())

    async def agent(turn):
        return member.get()

    async with Harness(plugin, agent=agent) as bot:
        await bot.put("one", sender="ann", chat="room")
        await bot.say("two", sender="bob", chat="room")
    assert [reply for reply in bot.replies if reply != "noted"] == ["nobody", "nobody"]
    assert set(seen) == ({"nobody", "kept"} if waits else {"nobody"})


async def test_a_plain_tool_does_not_see_what_the_last_call_set_in_its_thread():
    plugin, seen = Plugin("p"), []

    @plugin.tool
    def whoami(ctx) -> str:
        """Say who asks."""
        seen.append(member.get())
        member.set(ctx.sender_id)
        return "ok"

    async def agent(turn):
        return (await turn.call_tool("whoami", {})).content

    async with Harness(plugin, agent=agent) as bot:
        await bot.say("one", sender="ann")
        await bot.say("two", sender="bob")
    assert seen == ["nobody", "nobody"]


async def test_a_service_is_restarted_with_a_clean_context_whatever_it_did_to_its_task():
    plugin, seen, restarted = Plugin("p"), [], asyncio.Event()

    @plugin.service
    async def watch(ctx):
        seen.append(member.get())
        member.set("ann")
        if len(seen) == 1:
            await cancel_itself_and_wait()
        restarted.set()

    async with Harness(plugin, agent=echo), asyncio.timeout(10):
        await restarted.wait()
    assert seen == ["nobody", "nobody"]
