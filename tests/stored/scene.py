"""A bot caught with something of every kind in its store.

From the `tests` folder, `python -m stored.scene` writes the fixture of a new format. A released one never changes.
"""

import asyncio
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from chatspan.core.store.schema import MIGRATIONS
from chatspan.sdk import (
    Block,
    Button,
    Job,
    Limits,
    Media,
    NotSent,
    Plugin,
    Presentation,
    Rejected,
    ReplyPayload,
    RequireApproval,
    Schedule,
    Sender,
    SenderFields,
    hooks,
)
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Held, ToolUse

CENTURY_DAYS = 36_500
AGELESS = {"max_age_hours": CENTURY_DAYS * 24, "retention_days": CENTURY_DAYS, "dead_letter_days": CENTURY_DAYS}


class Plan(SenderFields, key="plan"):
    name: str


class Notes(BaseModel):
    text: str


class Line(MemoryChannel):
    limits = Limits(text=200)
    broken = False

    async def send(self, to, part):
        if self.broken and part.text.startswith("second"):
            raise NotSent(retry_after=1000)
        if self.broken and part.text == "unwanted":
            raise Rejected("the bot was blocked")
        return await super().send(to, part)


def bot_on(store):
    plugin = Plugin("scene")
    plugin.session_extension(Notes)

    @plugin.command
    async def prepare(arguments, ctx):
        await ctx.set_session_extension(Notes(text="kept"))
        await ctx.enqueue_next_turn_injection("INJECTED")
        await ctx.cron.add(Job(name="tea", schedule=Schedule(at="2090-01-01T09:00:00"), message="tea time"))
        return ReplyPayload("Ready?", presentation=Presentation((Button("Yes", "ready", "yes"),)))

    @plugin.command
    async def report(arguments, ctx):
        return ReplyPayload(f"first {'.' * 150}\n\nsecond {'.' * 150}", (Media(data=b"\x00\xff", filename="a.bin"),))

    @plugin.action
    async def ready(value, ctx):
        notes, jobs = await ctx.get_session_extension(Notes), await ctx.cron.list()
        return f"{value}, {notes.text}, {jobs[0].name}"

    @plugin.tool
    async def pay(amount: int, ctx) -> str:
        return f"paid {amount} on the {Plan.of(ctx.sender).name} plan"

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Pay?", timeout_ms=CENTURY_DAYS * 86_400_000)

    @plugin.on(hooks.before_agent_run)
    async def guard(event, ctx):
        return Block("no") if event.prompt == "forbidden" else None

    senders = ["talker", "payer", "reader", "blocker", "waiter"]
    channel = Line(owners=["owner"], allow_senders=senders, tokens_per_day=10**6)
    return Harness(plugin, channel=channel, store=store, config={"limits": AGELESS})


async def play(store):
    async with bot_on(store) as bot:
        bot.channel.broken = True
        await bot.say("/allow", "owner", "room")
        await bot.say("overheard remark", "talker", "room", addressed=False)
        await bot.say("let me in", "stranger")
        await bot.say("my name is Ünï 🙂", "talker", message_id="answered")
        await bot.say("forbidden", "blocker", message_id="blocked")
        await bot.say("unwanted", "blocker")
        await bot.say("/prepare", "talker")
        bot.model.script(ToolUse("pay", {"amount": 5}), held := Held("never"))
        await bot.say("pay", Sender("payer").extend(Plan(name="gold")))
        await bot.put("unanswered", "waiter")
        await held.reached.wait()
        await bot.put("/report", "reader")
        await bot.gateway.runtime.until(lambda: bot.replies[-1].startswith("first"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(play(Path(folder, "db")))
        with closing(sqlite3.connect(Path(folder, "db"))) as db:
            db.execute("DELETE FROM health")  # it names the machine
            Path(__file__).with_name(f"format-{len(MIGRATIONS)}.sql").write_text(
                "\n".join(db.iterdump()) + "\n", "utf-8"
            )
