import asyncio
import json
import subprocess
import sys
import threading

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from chatspan.core.admin.why import why
from chatspan.core.telemetry import metrics
from chatspan.sdk import Address, Block, Cancel, Plugin, Rejected, UseModel, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Failure
from support.collector import collector
from support.gateway import chatspan, clean_environment, write_config
from support.proxy import answering

TOKEN = "0123456789abcdef"
METRICS = {"admin": {"token": TOKEN, "port": 0}, "telemetry": {"metrics": True}}


async def scrape(bot, token=TOKEN):
    url, headers = f"{bot.gateway.runtime.admin.url}/metrics", {"Authorization": f"Bearer {token}"}
    async with aiohttp.request("GET", url, headers=headers) as response:
        if response.status != 200:
            return response.status
        families = text_string_to_metric_families(await response.text())
    return {
        (each.name.removeprefix("chatspan_"), *(value for _, value in sorted(each.labels.items()))): each.value
        for family in families
        for each in family.samples
    }


async def test_spans_carry_exactly_the_ids_that_handlers_saw():
    plugin = Plugin("greeter")

    @plugin.on(hooks.message_received)
    async def greet(event, ctx):
        await ctx.reply("a nested send")

    async with collector() as (url, spans, headers):
        telemetry = {"otlp_url": url, "otlp_headers": {"x-team": "a-secret-key"}}
        async with Harness(plugin, config={"telemetry": telemetry}) as bot:
            await bot.say("private words")
    exported = {span.span_id.hex(): span for span in spans}
    for name, _, ctx in bot.hooks:
        span = exported[ctx.span_id]
        assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (name, ctx.trace_id, ctx.parent_span_id)

    own = [span for span in spans if span.trace_id.hex() == bot.fired("agent_end")[0].ctx.trace_id]
    assert [span.name for span in own if not span.parent_span_id] == ["event"]
    assert all(span.parent_span_id.hex() in exported for span in own if span.parent_span_id)
    assert {"model", "delivery", "send", "message_sent"} <= {span.name for span in own}
    assert len(exported) == len(spans) and headers[0]["x-team"] == "a-secret-key"
    assert "private words" not in str(spans) and "a nested send" not in str(spans)


async def test_a_failed_model_call_is_an_error_span():
    async with collector() as (url, spans, _), Harness(config={"telemetry": {"otlp_url": url}}) as bot:
        bot.model.script(Failure(400))
        await bot.say("hello")
    assert {span.name for span in spans if span.status.code == span.status.STATUS_CODE_ERROR} == {"model", "event"}


class Refusing(MemoryChannel):
    async def send(self, to, part):
        if part.text == "rude":
            raise Rejected("not here")
        return await super().send(to, part)


@pytest.mark.parametrize(
    ("text", "errors"),
    [
        ("fine", set()),
        ("/crash", {"event", "command"}),
        ("unclaimable", {"event", "inbound_claim"}),
        ("misdirected", {"event", "suppressed"}),
        ("cancelled", set()),
        ("rude", {"delivery", "send"}),
    ],
)
async def test_spans_and_why_agree_on_what_went_wrong(text, errors):
    plugin = Plugin("error_prone")

    @plugin.command("crash")
    async def crash(arguments, ctx):
        """Crash."""
        raise RuntimeError

    @plugin.on(hooks.inbound_claim, on_error="block")
    async def claim(event, ctx):
        assert event.content != "unclaimable"

    @plugin.on(hooks.before_dispatch)
    async def divert(event, ctx):
        return {"misdirected": event.replace(to=Address("nowhere", "1")), "cancelled": Cancel("late")}.get(text)

    async with (
        collector() as (url, spans, _),
        Harness(plugin, channel=Refusing(dm_policy="open"), config={"telemetry": {"otlp_url": url}}) as bot,
    ):
        await bot.say(text)
        (story,) = await why(bot.gateway.runtime.store)
    assert {span.name for span in spans if span.status.code == span.status.STATUS_CODE_ERROR} == errors
    assert {step.kind for step in story.steps if step.tone == "bad"} == errors - {"event", "delivery"}
    assert (story.tone == "bad") == bool(errors)


async def test_a_collector_that_hangs_holds_up_neither_a_reply_nor_the_stop(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setattr("chatspan.core.telemetry.spans.FLUSH_SECONDS", 0.05)
    reached, released = asyncio.Event(), asyncio.Event()

    async def hang(request):
        reached.set()
        await released.wait()
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", hang)
    async with TestServer(app) as server:
        async with Harness(config={"telemetry": {"otlp_url": str(server.make_url("/v1/traces"))}}) as bot:
            await reached.wait()
            assert await bot.say("hello") == ["hello"]
        released.set()
        for thread in threading.enumerate():
            if thread.name.startswith("Otel"):  # the collector stays until the rest is flushed
                await asyncio.to_thread(thread.join)


async def test_metrics_count_events_steps_and_queues_behind_the_token():
    plugin = Plugin("redactor")

    @plugin.on(hooks.message_sending)
    async def crash(event, ctx):
        if event.content == "crash":
            raise RuntimeError

    async with Harness(plugin, config=METRICS) as bot:
        await bot.say("hello", sender="someone-known")
        await bot.say("/whoami")
        await bot.say("chatter", chat="a-group", addressed=False)
        await bot.say("crash")
        assert await scrape(bot, "wrong") == 401
        found = await scrape(bot)
    expected = {
        ("events_total", "test", "answered"): 1,
        ("events_total", "test", "command"): 1,
        ("events_total", "test", "no mention"): 1,
        ("deliveries_total", "test", "sent"): 2,
        ("step_seconds_count", "model", "test-model"): 2,
        ("step_seconds_count", "agent_end", "harness"): 2,
        ("step_failures_total", "message_sending", "redactor"): 1,
        ("dead_letters", "outbound"): 1,
        ("queue_waiting", "inbound"): 0,
        ("account_up", "test"): 1,
        ("store_up",): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert "someone-known" not in str(found) and "a-group" not in str(found)


async def test_an_outcome_label_leaves_out_the_plugin_and_the_error():
    plugin = Plugin("gatekeeper")

    @plugin.on(hooks.before_agent_run)
    async def block(event, ctx):
        return Block("not that") if event.prompt.endswith("forbidden") else None

    @plugin.on(hooks.message_sending)
    async def cancel(event, ctx):
        return Cancel("late") if event.content == "unwanted" else None

    async with Harness(plugin, config=METRICS) as bot:
        await bot.say("forbidden")
        await bot.say("unwanted")
        bot.model.script(Failure(400))
        await bot.say("hello")
        found = await scrape(bot)
    assert {key[2] for key in found if key[0] == "events_total"} == {
        "blocked",
        "cancelled_by_message_sending_hook",
        "failed",
    }
    assert {key[1] for key in found if key[0] == "queue_waiting"} == {"inbound", "outbound", "injection"}


async def test_users_cannot_make_labels_without_end(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LABEL_VALUES", 5)
    plugin = Plugin("router")

    @plugin.on(hooks.before_model_resolve)
    async def choose(event, ctx):
        return UseModel(model=event.prompt)

    async with Harness(plugin, config=METRICS) as bot:
        for number in range(8):
            await bot.say(f"model-{number}")
        found = await scrape(bot)
    calls = {key[2]: value for key, value in found.items() if key[:2] == ("step_seconds_count", "model")}
    assert len(calls) <= 5 and calls["other"] and sum(calls.values()) == 8


@pytest.mark.parametrize("parameter", ["key", "api-key", "tavilyApiKey", "access_token"])
async def test_a_key_in_a_configured_url_stays_out_of_the_log(parameter, caplog):
    async with answering(b"no HTTP\r\n\r\n", after=b"}") as place:
        url = f"http://{place}/v1?api-version=2024-10-21&{parameter}=sesame42"
        async with Harness(config={"providers": {"default": {"base_url": url}}}) as bot:
            await bot.say("hello")
    assert f"api-version=2024-10-21&{parameter}=***" in caplog.text and "sesame42" not in caplog.text


def test_nothing_is_imported_or_listening_while_it_is_off():
    program = """
import asyncio, sys
import chatspan.core.cli.run
from chatspan.core import Gateway

async def main():
    async with Gateway(store=":memory:") as gateway:
        assert not (gateway.runtime.scopes.on_handled or gateway.runtime.exporters.metrics)

asyncio.run(main())
assert not {"prometheus_client", "opentelemetry", "rich"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=clean_environment())


async def logs_of_a_hostile_failure(folder, *flags):
    (folder / "agent.py").write_text(
        "async def agent(turn):\n    raise ValueError('\\x1b[2J\\nERROR forged sk-a-secret-key')"
    )
    providers = {"unused": {"api_key": "sk-a-secret-key"}}
    write_config(folder, agents={"default": {"entry": "agent.py:agent"}}, providers=providers)
    _, _, logs = await chatspan(folder, "run", *flags, stdin="hello\n")
    assert "\x1b" not in logs and "sk-a-secret-key" not in logs
    return logs


async def test_readable_logs_show_escapes_as_text_and_cannot_be_forged(tmp_path):
    logs = await logs_of_a_hostile_failure(tmp_path)
    assert "\\x1b[2J\n    ERROR forged" in logs and "\nERROR forged" not in logs


async def test_json_logs_are_one_object_a_line(tmp_path):
    logs = await logs_of_a_hostile_failure(tmp_path, "--log-format", "json")
    (error,) = [line for line in map(json.loads, logs.splitlines()) if line["level"] == "error"]
    assert error.keys() == {"time", "level", "logger", "message", "exception"}
    assert "ValueError: \x1b[2J\nERROR forged ***" in error["exception"]
