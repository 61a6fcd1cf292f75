import asyncio
import json
import os
import re
import socket
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

from chatspan.bridges.webhook import Webhook, sign, verify
from chatspan.sdk import Address, NotSent, Part, Plugin, Rejected, SenderFields, SettingsError, hooks, markdown
from support.gateway import rows, running
from support.programs import require
from support.webhook import SECRET, Peer, event

MANUAL = (Path(__file__).parents[3] / "docs" / "webhook.md").read_text()
TO, PART = Address("webhook", "ticket-1"), Part(text="hi", tree=markdown.literal("hi"), nonce="n1")


class Desk(SenderFields, key="desk"):
    plan: str


async def agent(turn):
    desk = Desk.of(turn.ctx.sender)
    files = [(await file.read()).decode() for file in turn.attachments]
    return f"{turn.ctx.sender_id} {desk and desk.plan} {files}"


@pytest.fixture
async def peer():
    async with Peer() as peer:
        yield peer


@asynccontextmanager
async def serving(tmp_path, peer, *plugins):
    channel = peer.channel(dm_policy="open")
    async with running(tmp_path, channel, agent=agent, plugins=plugins, http={"port": 0}) as gateway:
        runtime = gateway.runtime
        await runtime.until(lambda: runtime.accounts["webhook"].state == "receiving")
        yield f"http://127.0.0.1:{runtime.receivers.server.port}/webhook"
        await runtime.settled()


@asynccontextmanager
async def opened(channel):
    await channel.open()
    try:
        yield channel
    finally:
        await channel.close()


async def test_the_manuals_event_brings_its_fields_and_gets_the_manuals_reply(tmp_path, peer):
    request, reply = re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL)
    async with serving(tmp_path, peer) as url:
        assert (await peer.post(url, request.encode()))[0] == 202
    assert peer.replies[0]["text"] == "42 pro ['hello']"
    assert peer.replies[0].keys() == json.loads(reply).keys()


async def test_the_manuals_shell_commands_sign_an_event(tmp_path, peer):
    require("curl"), require("openssl")
    async with serving(tmp_path, peer) as url:
        script = re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1].replace("http://127.0.0.1:8080/webhook", url)
        assert url in script
        shell = await asyncio.create_subprocess_shell(
            script, env={"PATH": os.environ["PATH"], "WEBHOOK_SECRET": SECRET}
        )
        await shell.wait()
    assert [reply["chat_id"] for reply in peer.replies] == ["ticket-7"]


async def test_202_comes_after_the_commit(tmp_path, peer):
    plugin, release = Plugin("hold"), asyncio.Event()

    @plugin.on(hooks.inbound_claim)
    async def hold(event, ctx):
        await release.wait()

    async with serving(tmp_path, peer, plugin) as url:
        assert (await peer.post(url, event(1, "kept safe")))[0] == 202
        assert "kept safe" in repr(rows(tmp_path / "chatspan.db", "SELECT * FROM inbox"))
        release.set()


async def test_a_replay_is_refused_and_a_retry_is_answered_once_even_after_a_restart(tmp_path, peer):
    body = json.dumps(event(1, "hi")).encode()
    headers = sign(SECRET, "first", body)
    async with serving(tmp_path, peer) as url:
        statuses = [(await peer.post(url, body, each))[0] for each in (headers, headers, sign(SECRET, "retry", body))]
    assert statuses == [202, 409, 202]
    async with serving(tmp_path, peer) as url:
        await peer.post(url, body, headers)
    assert len(peer.replies) == 1


async def test_a_request_without_a_good_signature_is_refused(tmp_path, peer):
    body = json.dumps(event(1, "hi")).encode()
    good = sign(SECRET, "1", body)
    async with serving(tmp_path, peer) as url:
        for headers in (
            {},
            sign("another-secret-altogether", "1", body),
            sign(SECRET, "1", body + b" "),
            sign(SECRET, "1", body, at=time.time() - 400),
            sign(SECRET, "1", body, at=time.time() + 400),
            good | {"webhook-id": "2"},
            good | {"webhook-signature": "v1,é"},
            good | {"webhook-timestamp": "9" * 5000},
        ):
            assert (await peer.post(url, body, headers))[0] == 401, headers
    assert not peer.replies


async def test_a_bad_body_is_refused_with_its_cause(tmp_path, peer):
    deep = {}
    for _ in range(40):
        deep = {"a": deep}
    async with serving(tmp_path, peer) as url:
        for body, status, cause in (
            (b"{", 400, "JSON"),
            (b'{"content": "\xff"}', 400, "UTF-8"),
            (b"[]", 400, "Expected `object`"),
            (b"[" * 200_000, 400, "32 levels"),
            (event(1, "hi", metadata=deep), 400, "32 levels"),
            (event(1, "hi", contnet="x"), 400, 'Did you mean "content"'),
            (event(1, "hi", sender={"id": 4.2}), 400, "sender.id"),
            (event(1, "hi", chat={"id": "1", "kind": "dm"}), 400, "chat.kind"),
            (event("", "hi"), 400, "message_id"),
            (event(1, "hi", kind="action"), 400, "event_id"),
            (event(1, "x" * (1 << 20)), 413, "size"),
        ):
            answer = await peer.post(url, body)
            assert answer[0] == status and cause in answer[1], answer
        lenient = (
            b"\xef\xbb\xbf" + json.dumps(event(7, None, sender={"id": 42, "name": None}) | {"content": "x"}).encode()
        )
        assert (await peer.post(url, lenient))[0] == 202
    assert [reply["text"] for reply in peer.replies] == ["42 None []"]


async def test_a_reply_is_repeated_under_one_idempotency_key(tmp_path, peer):
    peer.answers += ["drop"]
    async with serving(tmp_path, peer) as url:
        await peer.post(url, event(1, "hi"))
    assert peer.keys == [peer.replies[0]["id"]] * 2


@pytest.mark.parametrize("chats", [1, 2])
async def test_failures_in_several_chats_are_an_outage_that_is_waited_out(tmp_path, peer, monkeypatch, chats):
    monkeypatch.setattr("chatspan.core.outbound.retries.back_off", lambda *_: 0)
    plugin, together = Plugin("together"), asyncio.Barrier(chats)

    @plugin.on(hooks.message_sending)
    async def wait(event, ctx):
        await together.wait()

    peer.answers += [web.Response(status=500) for _ in range(60)]
    async with serving(tmp_path, peer, plugin) as url:
        for chat in range(chats):
            await peer.post(url, event(1, "hi", chat={"id": chat, "kind": "direct"}))
    assert (len(peer.replies), len(peer.keys)) == ((0, 12) if chats == 1 else (2, 62))


@pytest.mark.parametrize("fault", [502, 504, 522, "drop"])
async def test_an_outage_is_waited_out_with_one_chat_waiting(tmp_path, peer, monkeypatch, caplog, fault):
    monkeypatch.setattr("chatspan.core.outbound.retries.back_off", lambda *_: 0)
    peer.answers += [fault if fault == "drop" else web.Response(status=fault) for _ in range(20)]
    async with serving(tmp_path, peer) as url:
        await peer.post(url, event(1, "hi"))
    assert rows(tmp_path / "chatspan.db", "SELECT state FROM outbox") == [("done",)]
    assert peer.keys == [peer.replies[0]["id"]] * 21
    assert "webhook: replies are waiting" in caplog.text


async def test_a_reply_that_alone_draws_502_is_not_taken_for_an_outage(peer):
    async with opened(peer.channel()) as channel:
        for _ in range(3):
            peer.answers.append(web.Response(status=502))
            with pytest.raises(ConnectionError):
                await channel.send(TO, PART.replace(maybe_sent_since=1.0))
            await channel.send(Address("webhook", "ticket-2"), PART)


@pytest.mark.parametrize(
    ("status", "error"), [(503, NotSent), (500, ConnectionError), (307, Rejected), (410, Rejected)]
)
async def test_a_status_decides_what_happens_next_and_the_url_stays_secret(peer, status, error):
    peer.answers.append(web.Response(status=status))
    async with opened(peer.channel()) as channel:
        with pytest.raises(error, match=f"^reply_url answered {status}"):
            await channel.send(TO, PART)


async def test_a_closed_port_means_not_sent(peer):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with opened(peer.channel(reply_url=f"http://127.0.0.1:{unused.getsockname()[1]}")) as channel:
            with pytest.raises(NotSent):
                await channel.send(TO, PART)


async def test_the_receivers_own_id_is_used_if_it_gives_one(peer):
    peer.answers += [web.json_response({"message_id": 77}), web.Response(text="<html>" * 50_000)]
    async with opened(peer.channel()) as channel:
        assert [await channel.send(TO, PART) for _ in range(2)] == ["77", "n1"]


def test_a_base64_secret_is_decoded_and_any_one_signature_may_hold():
    headers = sign("whsec_" + "YWJj" * 6, "1", b"body")
    headers["webhook-signature"] = "v1,old " + headers["webhook-signature"]
    assert verify("abc" * 6, headers, b"body")


@pytest.mark.parametrize(
    "wrong",
    [
        {"secret": "short"},
        {"reply_url": "desk.example"},
        {"reply_url": "http://127.0.0.1:port/"},
        {"reply_url": "http://127.0.0.1:1/one\ttwo"},
        {"reply_url": "http://user:hunter2/x@127.0.0.1/"},
        {"route": "no-slash"},
    ],
)
def test_a_bad_setting_is_named_but_not_quoted(wrong):
    with pytest.raises(SettingsError, match=f"channels.webhook.{next(iter(wrong))}") as error:
        Webhook(**{"secret": SECRET, "reply_url": "http://127.0.0.1:1", **wrong})
    assert "hunter2" not in str(error.value)
