"""Both type checkers, on a user's file, against the installed wheel."""

import re
import sys

import pytest

from support.installs import environment, run

USER_FILE = """
from chatspan.core import Gateway
from chatspan.sdk import (
    Address, Block, Channel, ChannelSettings, Chat, ChatFields, Context, Handled, InboundEvent, Inbox, Part,
    Plugin, Sender, SenderFields, Settings, ToolCall, Turn, hooks,
)

class Billing(SenderFields, key="billing"):
    tier: str = "free"

class Project(ChatFields, key="project"):
    code: str

class Options(Settings):
    url: str

plugin = Plugin("billing", config=Options)

@plugin.enrich(ttl_ms=1000)
async def from_settings(event: InboundEvent, ctx: Context) -> Billing | None:
    return Billing(tier=plugin.settings(ctx).url)

@plugin.on(hooks.before_tool_call)
async def sound(event: ToolCall, ctx: Context) -> Block | None:
    billing, project = Billing.of(ctx.sender), Project.of(ctx.chat)
    return Block(billing.tier + project.code) if billing and project else None

class ToySettings(ChannelSettings):
    room: str

class Toy(Channel):
    name = "toy"
    settings: ToySettings

    async def receive(self, inbox: Inbox) -> None:
        sender = Sender(id="1").extend(Billing(tier="pro"))
        await inbox.put(InboundEvent(message_id="1", sender=sender, chat=Chat(self.settings.room, "direct")))

    async def send(self, to: Address, part: Part) -> str:
        return part.nonce

async def agent(turn: Turn) -> str:
    return turn.prompt

gateway = Gateway(agent=agent, channels=[Toy(room="a")], plugins=[plugin])

def mistakes(ctx: Context, billing: Billing) -> None:
    print(billing.teir)  # wrong
    Billing(teir="pro")  # wrong
    Billing.of(ctx.chat)  # wrong
    Project.of(ctx.sender)  # wrong
    print(Billing.of(ctx.sender).tier)  # wrong
    Sender(id="1").extend(Project(code="x"))  # wrong
    print(plugin.settings(ctx).ulr)  # wrong
    print(hooks.before_tol_call)  # wrong

@plugin.on(hooks.before_tool_call)  # wrong
async def wrong_event(event: InboundEvent, ctx: Context) -> None: ...

@plugin.on(hooks.before_tool_call)  # wrong
async def wrong_result(event: ToolCall, ctx: Context) -> Handled:
    return Handled()

@plugin.on(hooks.message_received)  # wrong
async def verdict_from_an_observer(event: InboundEvent, ctx: Context) -> Block:
    return Block("no")
"""
MISTAKES = {number for number, line in enumerate(USER_FILE.splitlines(), 1) if line.endswith("# wrong")}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("environment"))


@pytest.mark.parametrize("checker", ["mypy --strict --python-executable", "pyright --pythonpath"])
def test_each_mistake_is_an_error_and_nothing_else_is(checker, python, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it looks online for a newer version
    (tmp_path / "mine.py").write_text(USER_FILE)
    done = run(sys.executable, "-m", *checker.split(), python, "mine.py", cwd=tmp_path, check=False)
    flagged = {int(number) for number in re.findall(r"mine\.py:(\d+)[:\d]* ?-? error", done.stdout)}
    assert flagged == MISTAKES, done.stdout + done.stderr
