import asyncio
from base64 import b64encode

import aiohttp
import pytest

from chatspan.sdk import Settings, SettingsError, net, validate_settings
from support.network import REMOTE
from support.proxy import answering, proxy_to, tls_before

ONE = "http://127.0.0.1:1"
TWO = "http://127.0.0.1:2"


class WithProxy(Settings):
    proxy: net.ProxyUrl = None


def logged_in(proxy):
    return proxy.replace("://", "://me:hunter%32@")


@pytest.mark.parametrize("scheme", ["http", "https", "socks4", "socks5", "socks5h"])
@pytest.mark.parametrize("secure", [True, False])
async def test_each_kind_of_proxy_carries_requests(server, get, authority, environment, scheme, secure):
    environment.setenv("SSL_CERT_FILE", str(authority.file))
    greetings = []
    proxy_tls = authority.server if scheme == "https" else None
    async with (
        tls_before(server.url, authority.server) as front,
        proxy_to(front if secure else server.url, scheme, greetings=greetings, tls=proxy_tls) as proxy,
    ):
        environment.setenv("HTTPS_PROXY" if secure else "http_proxy", logged_in(proxy))
        assert await get(f"{'https' if secure else 'http'}://{REMOTE}/") == "hello"

    [greeting] = greetings
    login = {"socks4": b"me\0", "socks5": b"hunter2"}.get(scheme[:6], b64encode(b"me:hunter2"))
    assert REMOTE.encode() in greeting and login in greeting
    # This proxy passes a plain request on as it is, so the server shows what the proxy was sent.
    proxy_reads_it = scheme.startswith("http") and not secure
    assert ("Proxy-Authorization" in server.requests[1].headers) == proxy_reads_it


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize("secure", [True, False])
async def test_a_websocket_goes_through_a_tunnel(server, authority, environment, scheme, secure):
    environment.setenv("SSL_CERT_FILE", str(authority.file))
    greetings = []
    async with (
        tls_before(server.url, authority.server) as front,
        proxy_to(front if secure else server.url, scheme, greetings=greetings) as proxy,
    ):
        environment.setenv("ALL_PROXY", proxy)
        url = f"{'wss' if secure else 'ws'}://{REMOTE}/socket"
        async with net.session() as session, session.ws_connect(url) as socket:
            assert await socket.receive_str() == "hello"
    assert greetings[0].startswith(b"CONNECT" if scheme == "http" else b"\5")


async def test_each_redirect_chooses_its_own_route(server, make_client, environment):
    greetings = []
    async with proxy_to(server.url, "http", greetings=greetings) as proxy:
        environment.setenv("HTTP_PROXY", logged_in(proxy))
        async with make_client() as client:
            assert await net.download(client, f"http://{REMOTE}/redirect?to={server.url}/end", 100) == b"hello"
    assert len(greetings) == 1
    assert "Proxy-Authorization" not in server.requests[1].headers


async def test_the_setting_wins_even_for_loopback(server, get, environment):
    environment.setenv("HTTP_PROXY", ONE)
    environment.setenv("NO_PROXY", "*")
    async with proxy_to(server.url, "http") as proxy:
        assert await get(TWO, proxy) == "hello"


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"HTTPS_PROXY": ONE, "HTTP_PROXY": TWO}, "wss://a.invalid", ONE),
        ({"HTTPS_PROXY": ONE, "HTTP_PROXY": TWO}, "ws://a.invalid", TWO),
        ({"HTTP_PROXY": TWO}, "https://a.invalid", None),
        ({"HTTPS_PROXY": ONE, "https_proxy": TWO}, "https://a.invalid", TWO),
        ({"HTTPS_PROXY": ONE, "all_proxy": TWO}, "https://a.invalid", ONE),
        ({"HTTPS_PROXY": "", "ALL_PROXY": TWO}, "https://a.invalid", TWO),
        ({"HTTPS_PROXY": "127.0.0.1:1"}, "https://a.invalid", ONE),
    ],
)
async def test_which_variable_applies(environment, variables, url, expected):
    for name, value in variables.items():
        environment.setenv(name, value)
    assert net.proxy_for(url) == expected


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("", "localhost LOCALHOST. a.localhost 127.0.0.2 [::1] [::ffff:127.0.0.1] 0.0.0.0", "localhost.invalid"),
        ("*", "a.invalid 192.0.2.1", ""),
        ("x.invalid, A.invalid", "a.invalid b.a.invalid a.invalid.:8443", "ba.invalid a.invalid.test"),
        (".a.invalid *.b.invalid", "a.invalid c.a.invalid c.b.invalid", "c.invalid"),
        ("a.invalid:443,[2001:db8::1]:8443", "a.invalid [2001:db8::1]:8443", "a.invalid:8443 [2001:db8::1]"),
        ("192.0.2.0/25,2001:db8::1,2.200", "192.0.2.7 [2001:db8::1]", "192.0.2.200 [2001:db8::2] a.invalid"),
    ],
)
async def test_loopback_and_no_proxy_go_direct(environment, no_proxy, direct, proxied):
    environment.setenv("ALL_PROXY", ONE)
    environment.setenv("no_proxy", no_proxy)
    routes = {host: net.proxy_for(f"https://{host}/") for host in f"{direct} {proxied}".split()}
    assert routes == dict.fromkeys(direct.split()) | dict.fromkeys(proxied.split(), ONE)


async def test_a_malformed_variable_stops_only_what_would_use_it(server, get, environment):
    environment.setenv("HTTP_PROXY", "http://me:hunter/2@127.0.0.1:1")
    assert await get(server.url) == "hello"
    with pytest.raises(net.Unreachable, match="the variable HTTP_PROXY should be a URL") as raised:
        await get(f"http://{REMOTE}/")
    assert "hunter" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_refused_login_never_left_and_shows_no_password(get, scheme):
    async with answering(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n", after=b"\r\n\r\n") as place:
        with pytest.raises(net.Unreachable) as raised:
            await get(f"{scheme}://{REMOTE}/key", f"http://me:hunter2@{place}")
    assert str(raised.value) == f"cannot connect to {REMOTE}: the proxy answered 407 (through the proxy {place})"


async def test_a_silent_proxy_is_given_up_on(environment):
    held = []
    async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0) as silent:
        proxy = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}"
        async with net.session(proxy, timeout=aiohttp.ClientTimeout(sock_connect=0.05)) as session:
            with pytest.raises(net.Unreachable, match="no connection in time"):
                await session.get(f"https://{REMOTE}/")
        for writer in held:
            writer.close()


async def test_netrc_is_not_read(server, get, environment, tmp_path):
    (tmp_path / "netrc").write_text("default login me password hunter2\n")
    environment.setenv("NETRC", str(tmp_path / "netrc"))
    async with proxy_to(server.url, "http") as proxy:
        environment.setenv("HTTP_PROXY", proxy)
        await get(f"http://{REMOTE}/")
    assert not {"Authorization", "Proxy-Authorization"} & set(server.requests[0].headers)


@pytest.mark.parametrize(
    "url", ["me:hunter2@host:1", "ftp://me:hunter2@host", "http://me:1/hunter2@host", "http://hunter2:x", "http://"]
)
def test_a_malformed_setting_is_refused_without_quoting_it(url):
    with pytest.raises(SettingsError, match=r"^proxy: should be a URL such as http://host:3128") as raised:
        validate_settings(WithProxy, {"proxy": url})
    assert "hunter2" not in str(raised.value)


def test_the_setting_is_secret_and_may_be_empty():
    assert "hunter2" not in repr(WithProxy(proxy=" socks5://me:hunter2@[::1] "))
    assert WithProxy(proxy="").proxy is None
