"""What the smallest adapter is given, and what the author of a wrong one is told."""

import asyncio
import inspect
import re

import pytest

from chatspan.core import Gateway
from chatspan.sdk import (
    Block,
    Channel,
    Chat,
    Context,
    InboundEvent,
    InvalidEvent,
    Limits,
    NotSent,
    Plugin,
    RequireApproval,
    Sender,
    SenderFields,
    Settings,
    SettingsError,
    ToolCall,
    hooks,
)
from support.gateway import chatspan, running, write_config


class Pager(Channel):
    name = "pager"
    limits = Limits(text=200)

    def __init__(self, **settings):
        super().__init__(**settings)
        self.incoming, self.outgoing = asyncio.Queue(), asyncio.Queue()

    async def receive(self, inbox):
        while True:
            id, user, text = await self.incoming.get()
            sender = Sender(id=user).extend(PagerSender(area="north"))
            await inbox.put(InboundEvent(message_id=id, sender=sender, chat=Chat(user, "direct"), content=text))

    async def send(self, to, part):
        await self.outgoing.put(part.text)
        return part.nonce


class PagerSender(SenderFields, key="pager"):
    area: str


async def test_twenty_lines_carry_a_long_stream_and_an_approval(tmp_path):
    assert len([line for line in inspect.getsource(Pager).splitlines() if line.strip()]) <= 20
    plugin, words = Plugin("doors"), [f"word{number}" for number in range(400)]

    @plugin.tool
    async def unlock() -> str:
        """Unlock the door."""
        return "unlocked"

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Unlock the door?")

    async def agent(turn):
        yield (await turn.call_tool("unlock", {})).content
        for word in words:
            yield f" **{word}**"

    pager = Pager(owners=["1"])
    async with running(tmp_path, pager, agent=agent, plugins=[plugin]):
        pager.incoming.put_nowait(("a", "1", "let me in"))
        while not (command := re.search(r"/approve \w+ allow-once", await pager.outgoing.get())):
            pass
        pager.incoming.put_nowait(("b", "1", command[0]))
        parts = []
        while not parts or not parts[-1].endswith(words[-1]):
            parts.append(await pager.outgoing.get())
    assert max(map(len, parts)) <= 200
    assert " ".join(parts[next(i for i, p in enumerate(parts) if "unlocked" in p) :]).split() == ["unlocked", *words]


async def test_two_methods_get_restarts_retries_deduplication_access_and_order(tmp_path):
    class Flaky(Pager):
        receives = sends = 0

        async def receive(self, inbox):
            self.receives += 1
            if self.receives == 1:
                raise ConnectionError
            await super().receive(inbox)

        async def send(self, to, part):
            self.sends += 1
            if self.sends == 1:
                raise NotSent(retry_after=0.01)
            return await super().send(to, part)

    async def agent(turn):
        return turn.prompt

    pager = Flaky(dm_policy="allowlist", allow_senders=[1])
    for message in ("a", "1", "one"), ("a", "1", "one"), ("b", "2", "a stranger"), ("c", "1", "two"):
        pager.incoming.put_nowait(message)
    async with running(tmp_path, pager, agent=agent, agents={"default": {"queue": "followup"}}):
        assert [await pager.outgoing.get(), await pager.outgoing.get()] == ["one", "two"]


async def test_an_adapter_a_plugin_and_an_agent_meet_in_one_served_gateway(tmp_path):
    class Plan(SenderFields, key="plan"):
        level: str = "basic"

    class Options(Settings):
        premium: tuple[str, ...] = ("1",)

    plugin = Plugin("plans", config=Options)

    @plugin.enrich(ttl_ms=300_000)
    async def find_plan(event: InboundEvent, ctx: Context) -> Plan | None:
        return Plan(level="premium") if event.sender.id in plugin.settings(ctx).premium else None

    @plugin.tool
    async def forecast(day: str, ctx: Context) -> str:
        """Tell the weather."""
        return f"Sun in the {PagerSender.of(ctx.sender).area} on {day}"

    @plugin.on("before_tool_call", priority=50)
    async def premium_only(event: ToolCall, ctx: Context) -> Block | None:
        plan = Plan.of(ctx.sender)
        return None if plan and plan.level == "premium" else Block("basic plan", message="Upgrade first.")

    async def agent(turn):
        assert list(turn.tools[0].parameters["properties"]) == ["day"]
        if turn.prompt == "hush":
            return None
        return f"{turn.ctx.sender_id}: {(await turn.call_tool('forecast', {'day': turn.prompt})).content}"

    pager = Pager(owners=["1", "2", "3"])
    gateway = Gateway(agent=agent, channels=[pager], plugins=[plugin], store=tmp_path / "chatspan.db")
    serving = asyncio.create_task(gateway.serve())
    for message in ("a", "3", "hush"), ("b", "1", "Monday"), ("c", "2", "Monday"):
        pager.incoming.put_nowait(message)
    first, second = sorted([await pager.outgoing.get(), await pager.outgoing.get()])
    gateway.stop()
    await serving
    assert first == "1: Sun in the north on Monday"
    assert second.startswith("2: ") and "Upgrade first." in second
    assert pager.outgoing.empty()


HEAD = "from chatspan.sdk import Channel\nclass Toy(Channel):\n"
NAME = "    name = 'toy'\n"
RECEIVE = "    async def receive(self, inbox): ...\n"
SEND = "    async def send(self, to, part): ...\n"


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (HEAD + RECEIVE + SEND, 'Add: name = "toy"'),
        (HEAD + NAME + RECEIVE, r"Add: async def send\(self, to, part\)"),
        (HEAD + NAME + RECEIVE.replace("receive", "recieve") + SEND, r"Add: async def receive\(self, inbox\)"),
        (HEAD + NAME + RECEIVE + SEND.replace("async ", ""), "Add: async def send"),
        (HEAD + NAME + RECEIVE + SEND.replace("to, part", "text"), r"Add: async def send\(self, to, part\)"),
        (HEAD + NAME + RECEIVE + SEND + "    async def edit(self, to, id, part): ...", "both `edit` and `delete`"),
        (HEAD + NAME + RECEIVE + SEND + "    def __init__(self): ...", r"super\(\).__init__\(\*\*settings\)"),
        (HEAD + NAME + RECEIVE + SEND + "    limits = 4000", r"Limits\(text="),
        (HEAD + NAME + RECEIVE + SEND + "    settings: dict", "subclass of ChannelSettings"),
        ("class Toy: ...", "one subclass of Channel"),
        ("from chatspan.sdk import Chanel", "line 1 cannot be loaded: ImportError"),
    ],
)
def test_a_wrong_adapter_stops_the_start_and_says_what_to_add(source, advice, tmp_path):
    (tmp_path / "toy.py").write_text(source)
    with pytest.raises(SettingsError, match=advice):
        Gateway(config=write_config(tmp_path, channels={"toy": {"path": "toy.py"}}))


async def test_an_adapter_that_an_upgrade_removed_stops_the_start(tmp_path):
    write_config(tmp_path, channels={"terminal": {}, "webhok": {}})
    code, out, err = await chatspan(tmp_path, "run", stdin="hello\n")
    assert code and not out and "Traceback" not in err
    assert 'Did you mean "webhook"?' in err and "Install its package" in err


@pytest.mark.parametrize(
    ("wrong", "field"),
    [
        ({"message_id": 7}, "message_id"),
        ({"sender": Sender("")}, "sender.id"),
        ({"sender": "ada"}, "sender"),
        ({"chat": Chat("1", "dm")}, "chat.kind"),
        ({"content": None}, "content"),
        ({"metadata": {"client": object()}}, "metadata"),
        ({"kind": "edit"}, "event_id"),
    ],
)
async def test_a_bad_event_is_set_aside_by_field(harness, wrong, field):
    bot = await harness()
    good = InboundEvent(message_id="1", sender=Sender("ada"), chat=Chat("ada", "direct"), content="hi")
    (error,) = await bot.gateway.runtime.accounts["test"].inbox.put(good.replace(**wrong))
    assert isinstance(error, InvalidEvent) and f"event.{field}" in str(error)
    await bot.settled()
    assert not bot.fired("message_received")
