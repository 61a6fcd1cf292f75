import asyncio
import socket
import traceback

import aiohttp
import httpx
import pytest

from chatspan.sdk import NotSent, net
from support.proxy import answering


@pytest.fixture
def closed_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize("scheme", [None, "http", "socks5"])
async def test_a_refused_connection_never_left(get, make_client, closed_url, scheme):
    proxy = closed_url.replace("http", scheme) if scheme else None
    with pytest.raises(net.Unreachable) as raised:
        await get(f"{closed_url}/" + "private-key", proxy)
    assert isinstance(raised.value, NotSent)
    assert isinstance(raised.value, httpx.ConnectError if make_client is net.client else aiohttp.ClientConnectionError)
    assert "/private-key" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("answer", [b"", b"nonsense\r\n\r\n"])
async def test_a_request_without_an_answer_may_have_arrived(make_client, answer):
    expected = httpx.HTTPError if make_client is net.client else aiohttp.ClientError
    async with answering(answer, after=b"\r\n\r\n") as place, make_client() as client:
        with pytest.raises(expected) as raised:
            await client.post(f"http://{place}/")
    assert not isinstance(raised.value, net.Unreachable | httpx.ConnectError)


@pytest.mark.parametrize("path", ["/", "/endless", "/packed", "/redirect?to=/endless"])
async def test_a_download_stops_at_its_limit(server, make_client, path):
    async with make_client() as client:
        assert await net.download(client, server.url, 5) == b"hello"
        with pytest.raises(net.TooLarge):
            await net.download(client, server.url + path, 4 if path == "/" else 50_000)


async def test_a_failed_download_tells_why_without_its_url(server, make_client, closed_url):
    cut_short = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"
    async with make_client() as client, answering(cut_short, after=b"\r\n\r\n") as place:
        for url, status in [(server.url, 404), (closed_url, None), (f"http://{place}", None), ("file://", None)]:
            with pytest.raises(net.DownloadFailed) as raised:
                await net.download(client, f"{url}/missing", 100)
            assert raised.value.status == status
            assert "missing" not in str(raised.value) and raised.value.__context__ is None


def test_back_off_doubles_up_to_its_longest():
    for failures, seconds in [(1, 0.25), (3, 1), (10_000, 60)]:
        assert 0.8 * seconds <= net.back_off(failures) <= seconds
    assert 1.6 <= net.back_off(2, 5, first=1) <= 2


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
async def test_a_request_with_an_effect_is_sent_once(make_client, method):
    arrived = []

    async def hang_up(reader, writer):
        arrived.append(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1") as server, make_client() as client:
        with pytest.raises((httpx.HTTPError, aiohttp.ClientError)) as raised:
            await client.request(method, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
    assert len(arrived) == 1
    assert not isinstance(raised.value, net.Unreachable | httpx.ConnectError)


async def test_a_download_from_a_malformed_url_fails_like_any_other(make_client):
    async with make_client() as client:
        with pytest.raises(net.DownloadFailed):
            await net.download(client, "http://127.0.0.1:99999/", 10)
