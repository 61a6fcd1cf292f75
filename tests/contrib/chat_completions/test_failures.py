import asyncio
import socket
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from chatspan.sdk import File, Message, SettingsError
from chatspan.sdk.models import ModelError, ModelRequest
from chatspan.testing.model import Failure, Finish, Held
from support.proxy import answering, proxy_to

HELLO = ModelRequest("m", "", [], [Message("user", "hello")])
FINISHED = b'data: {"choices":[{"delta":{"content":"All"},"finish_reason":"stop"}]}\n\n'


async def failure_of(provider, request=HELLO):
    with pytest.raises(ModelError) as raised:
        await provider.complete(request)
    return raised.value


@pytest.mark.parametrize(
    ("failure", "tries"),
    [
        (Failure(500), 3),
        (Failure(408), 3),
        (Failure(429, headers={"retry-after-ms": "1", "retry-after": "900"}), 3),
        (Failure(429, headers={"retry-after": "soon"}), 3),
        (Failure(400, headers={"x-should-retry": "true"}), 3),
        (Failure(429, headers={"retry-after": "900"}), 1),
        (Failure(429, headers={"retry-after": formatdate(time.time() + 86400, usegmt=True)}), 1),
        (Failure(429, code="insufficient_quota"), 1),
        (Failure(500, headers={"x-should-retry": "false"}), 1),
        (Failure(400), 1),
        (Failure(307, headers={"location": "/v1/chat/completions"}), 1),
        (["Half", Finish("content_filter")], 1),
    ],
    ids=lambda value: str(getattr(value, "status", "")),
)
async def test_only_what_may_pass_is_retried(model, provider, failure, tries):
    model.answer = lambda request: failure
    await failure_of(provider)
    assert len(model.requests) == tries


@pytest.mark.parametrize(
    ("answer", "window"),
    [
        (Failure(400, "Too long.", "context_length_exceeded"), None),
        (Failure(400, "This model's maximum context length is 4096 tokens."), 4096),
        (b'data: {"error":{"code":400,"type":"exceed_context_size_error","n_ctx":1024}}\n\n', 1024),
    ],
)
async def test_an_overflow_is_told_apart(model, provider, answer, window):
    model.script(answer)
    error = await failure_of(provider)
    assert (error.kind, error.window) == ("overflow", window)


async def test_a_refusal_of_images_is_told_apart(model, provider):
    model.answer = lambda request: Failure(500, "image input is not supported")
    with_image = HELLO.replace(images=[File("image", "a.png", "image/png", b"png")])
    assert (await failure_of(provider, with_image)).kind == "images"
    assert (await failure_of(provider)).kind == "other"


async def test_refused_keys_are_learnt_once(model, connect):
    def picky(request):
        if "max_tokens" in request:
            return Failure(400, "Use 'max_completion_tokens' instead.")
        return Failure(422, "stream_options: not permitted") if "stream_options" in request else "fine"

    model.answer = picky
    provider = connect(retries=0)
    for _ in range(2):
        assert (await provider.complete(HELLO.replace(options={"max_tokens": 5}))).text == "fine"
    assert [request.get("max_completion_tokens") for request in model.requests] == [None, 5, 5, 5]


async def test_a_wrong_key_is_named_but_not_shown(model, connect):
    model.api_key = "right-key"
    message = str(await failure_of(connect(api_key="wrong-key")))
    assert "providers.main" in message and "`api_key`" in message and "wrong-key" not in message
    assert (await connect(api_key="right-key\n").complete(HELLO)).text == "hello"


@pytest.mark.parametrize("settings", [{"api_key": "sk-1\nsk-2"}, {"api_key": "sk-1…"}])
async def test_a_malformed_setting_is_a_model_error(connect, settings):
    message = str(await failure_of(connect(**settings)))
    assert "malformed" in message and "sk-1" not in message


async def test_a_malformed_proxy_is_refused_with_the_settings(connect):
    with pytest.raises(SettingsError, match=r"providers\.main\.proxy") as raised:
        connect(proxy="ftp://me:sk-1@127.0.0.1")
    assert "sk-1" not in str(raised.value)


async def test_a_server_that_is_down_is_a_model_error(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        error = await failure_of(connect(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}"))
    assert "connection failed" in str(error)


async def test_a_silent_server_is_given_up(model, connect):
    model.script(["Hel", Held()])
    assert "silent for `stall_seconds`" in str(await failure_of(connect(stall_seconds=0.05, retries=0)))


async def test_a_slow_stream_that_keeps_coming_is_no_stall(model, connect):
    async def word(request):
        await asyncio.sleep(0.01)
        return ["a", b"\n"]

    model.script([word] * 80)
    assert (await connect(stall_seconds=0.6, retries=0).complete(HELLO)).text == "a" * 80


@pytest.mark.parametrize("limit", ["stall_seconds", "timeout_seconds"])
async def test_an_answer_stands_if_the_server_falls_silent_after_it(model, connect, limit):
    model.script([FINISHED, Held()])
    assert (await connect(retries=0, **{limit: 1}).complete(HELLO)).text == "All"


async def test_text_that_follows_a_finish_reason_is_read_to_its_end(model, connect):
    async def word(request):
        await asyncio.sleep(0.01)
        return FINISHED

    model.script([word] * 80)
    assert (await connect(stall_seconds=1, retries=0).complete(HELLO)).text == "All" * 80


async def test_keep_alives_do_not_outlast_the_deadline(model, connect):
    async def ping(request):
        await asyncio.sleep(0.01)
        return [b": ping\n\n", ping]

    model.script(ping)
    assert "timeout_seconds" in str(await failure_of(connect(timeout_seconds=0.1)))


async def test_servers_that_do_not_stream(connect):
    async def page(request):
        return web.Response(text="<html>", content_type="text/html")

    async def whole(request):
        return web.json_response({"choices": [{"message": {"content": "All"}, "finish_reason": "stop"}]})

    app = web.Application()
    app.add_routes([web.post("/chat/completions", page), web.post("/v1/chat/completions", whole)])
    async with TestServer(app) as server:
        assert "/v1" in str(await failure_of(connect(base_url=str(server.make_url("")))))
        assert (await connect(base_url=str(server.make_url("/v1"))).complete(HELLO)).text == "All"


async def test_calls_do_not_wait_for_a_free_connection(model, provider):
    held = Held("done")
    model.answer = lambda request: held
    calls = asyncio.gather(*(provider.complete(HELLO) for _ in range(150)))
    await model.until(lambda: len(model.requests) == 150)
    held.release()
    assert {answer.text for answer in await calls} == {"done"}


async def test_a_kept_connection_that_the_server_closes_costs_no_retry(connect):
    used = set()

    async def once_for_each_connection(request):
        if request.transport in used:
            request.transport.close()
        used.add(request.transport)
        return web.json_response({"choices": [{"message": {"content": "All"}, "finish_reason": "stop"}]})

    app = web.Application()
    app.add_routes([web.post("/chat/completions", once_for_each_connection)])
    async with TestServer(app) as server:
        provider = connect(base_url=str(server.make_url("")), retries=0)
        assert [(await provider.complete(HELLO)).text for _ in range(3)] == ["All"] * 3
    assert len(used) == 3


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_the_proxy_carries_chat_and_every_other_request(model, connect, scheme):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with proxy_to(model.base_url, scheme) as proxy:
            provider = connect(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1", proxy=proxy)
            model.script("Proxied")
            assert (await provider.complete(HELLO)).text == "Proxied"
            assert await provider.list_models()
            await provider.close()


async def test_a_proxys_refusal_does_not_show_its_password(connect):
    async with answering(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n", after=b"\r\n\r\n") as place:
        provider = connect(base_url=f"https://{place}/v1", proxy=f"http://me:hunter%32@{place}", retries=0)
        for call in (provider.complete(HELLO), provider.list_models()):
            with pytest.raises(ModelError, match="407") as raised:
                await call
            assert "hunter" not in str(raised.value)
