"""What authors get wrong at first, and what they are told."""

import asyncio
from typing import Annotated

import pytest

from chatspan.core import Gateway
from chatspan.sdk import (
    Address,
    Chat,
    Context,
    ForModel,
    Handled,
    Limits,
    Plugin,
    ReplyPayload,
    Sender,
    SenderFields,
    SettingsError,
)
from chatspan.testing import MemoryChannel


def returning(hook, make):
    plugin = Plugin("p")

    @plugin.on(hook)
    async def handler(event, ctx):
        return make(event)

    return plugin


def adapter(**members):
    return Gateway(channels=[type("Mine", (MemoryChannel,), members)()])


async def takes_two(first, second): ...


@pytest.mark.parametrize(
    ("hook", "make", "sent"),
    [
        ("before_dispatch", lambda event: event.replace(payloads=[*event.payloads, "more"]), ["hi", "more"]),
        ("reply_payload_sending", lambda event: event.replace(payload="other"), ["other"]),
    ],
)
async def test_text_stands_for_a_payload_in_a_changed_event(harness, hook, make, sent):
    assert await (await harness(returning(hook, make))).say("hi") == sent


@pytest.mark.parametrize(
    ("hook", "result", "told"),
    [
        ("message_sending", "text", "takes Cancel(...) or event.replace(content=...) or None"),
        ("inbound_claim", Handled, "it returned the class Handled"),
        ("inbound_claim", Handled(ReplyPayload("x", presentation=[])), "got `array` - at `presentation`"),
    ],
)
async def test_a_wrong_result_is_explained_without_a_traceback(harness, caplog, hook, result, told):
    await (await harness(returning(hook, lambda event: result))).say("hi")
    assert told in caplog.text and "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (lambda: Gateway(takes_two), "async def agent(turn)"),
        (lambda: Gateway(channels=MemoryChannel()), "channels=[one]"),
        (lambda: Gateway(plugins=Plugin("p")), "plugins=[one]"),
        (lambda: Plugin("p", config={"url": "x"}), "config is a subclass of Settings"),
        (lambda: Plugin("p").session_extension(dict), "BaseModel"),
        (lambda: Plugin("p").tool("search"), "@plugin.tool(name='search')"),
        (lambda: Plugin("p").enrich(1000), "@plugin.enrich(ttl_ms=1000)"),
        (lambda: adapter(typing=lambda self, to: None), "async def typing(self, to)"),
        (lambda: adapter(pin=takes_two), "async def pin(self, to, message_id)"),
        (lambda: adapter(limits=Limits(unit="chars")), "'chars' - at `limits.unit`"),
    ],
)
def test_a_wrong_declaration_stops_the_start(mistake, told):
    with pytest.raises(SettingsError) as refusal:
        mistake()
    assert told in str(refusal.value)


async def test_a_gateway_says_how_to_start_it():
    gateway = Gateway(store=":memory:")
    with pytest.raises(RuntimeError, match=r"await gateway\.serve"):
        gateway.run()
    for early in gateway.send(Address("a", "1"), "hi"), gateway.reload():
        with pytest.raises(RuntimeError, match="async with gateway"):
            await early


async def test_a_bug_in_receive_is_logged_with_its_line(caplog):
    failed = asyncio.Event()

    class Buggy(MemoryChannel):
        async def receive(self, inbox):
            failed.set()
            Sender(identifier="1")

    async with Gateway(channels=[Buggy(owners=["1"])], store=":memory:"):
        await failed.wait()
    assert 'Sender(identifier="1")' in caplog.text


async def test_an_echoing_bot_with_a_settings_file_is_told_which_key_to_add(tmp_path, caplog):
    (tmp_path / "chatspan.toml").write_text('store = ":memory:"')
    async with Gateway(channels=[MemoryChannel(owners=["1"])], config=tmp_path / "chatspan.toml"):
        assert "[agents.default]" in caplog.text and "CHATSPAN_MODEL" not in caplog.text


class Marked(SenderFields, key="marked"):
    called: Annotated[str, ForModel()] = "a"
    optional: Annotated[str, ForModel] | None = "b"
    hidden: str | None = "c"


def test_each_way_of_marking_a_field_for_the_model_counts():
    assert Sender("1").extend(Marked()).for_model == ("marked.called", "marked.optional")


@pytest.mark.parametrize("holder", [Context(), Chat("1", "direct")])
def test_a_senders_fields_are_read_only_from_a_sender(holder):
    with pytest.raises(TypeError, match=r"Marked\.of takes ctx\.sender"):
        Marked.of(holder)


def test_a_misspelt_field_is_refused_but_a_stored_one_that_was_removed_is_not():
    class Billing(SenderFields, key="billing"):
        tier: str = "free"

    with pytest.raises(ValueError, match="teir"):
        Billing(teir="pro")
    stored = Sender("1", extensions={"billing": {"tier": "pro", "retired": 1}})
    assert Billing.of(stored) == Billing(tier="pro")
