import re
import socket
from urllib.parse import quote

import pytest

from chatspan.core import Gateway
from chatspan.core.admin.pages import PAGES
from chatspan.sdk import Sender, SettingsError
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import ToolUse
from support.operating import TOKEN, Unreliable, billing

HOSTILE = "<img src=x onerror=alert(1)>\"'[red]\x1b[2J\u202e"


async def post(operator, path, status, headers=None, **fields):
    async with operator.http.post(path, data=fields, headers=headers, allow_redirects=False) as response:
        assert response.status == status, await response.text()
        return response


async def submit(operator, method, **fields):
    """Send a form as the page does, and return the notice that follows."""
    proof = re.search('name="proof" value="(.*?)"', await operator.page("/cron"))[1]
    await post(operator, f"/do/{method}", 303, proof=proof, **fields)
    return re.search('role="status">(.*?)</p>', await operator.page("/cron"), re.DOTALL)[1]


async def test_nothing_listens_unless_admin_is_set():
    async with Harness() as bot:
        assert "admin" not in vars(bot.gateway.runtime)


async def test_a_missing_or_short_token_or_a_taken_port_stops_the_start():
    for admin, named in (({}, "admin.token: is missing"), ({"token": "short"}, "16 characters")):
        with pytest.raises(SettingsError, match=named):
            Gateway(config={"admin": admin})
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SettingsError, match=r"admin\.port"):
        async with Harness(config={"admin": {"token": TOKEN, "port": taken.getsockname()[1]}}):
            pass


async def test_every_route_but_the_health_checks_refuses_a_missing_or_wrong_token(operator):
    admin = (await operator.start()).gateway.runtime.admin
    assert operator.url.startswith("http://127.0.0.1:")
    methods = [*admin._api.reads, *admin._api.changes]
    paths = [*PAGES, "export", "sign-in", "sign-out", "nowhere", *(path[1:] for path in admin.routes)]
    paths += [f"{prefix}/{method}" for method in methods for prefix in ("api", "do")]
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {TOKEN}é"}):
        for path in paths:
            for verb in ("GET", "POST"):
                async with operator.http.request(verb, f"/{path}?token={TOKEN}", headers=headers) as response:
                    assert response.status == 401, (verb, path)
    for path in ("/healthz", "/readyz"):
        async with operator.http.get(path) as response:
            assert response.status == 200


async def test_a_signed_in_browser_cannot_be_made_to_act_by_another_site(operator):
    bot = await operator.start(channel=(channel := Unreliable()))
    channel.refuse()
    await bot.say("hello")
    signed_in = await post(operator, "/sign-in", 303, token=TOKEN, back="//elsewhere.example/")
    assert signed_in.headers["Location"] == "/"
    assert "HttpOnly" in signed_in.headers["Set-Cookie"] and "SameSite=Strict" in signed_in.headers["Set-Cookie"]
    proof = re.search('name="proof" value="(.*?)"', await operator.page("/"))[1]

    await post(operator, "/do/outbox.drop", 403, id="all")
    await post(operator, "/do/outbox.drop", 403, id="all", proof="guessed")
    await post(operator, "/do/outbox.drop", 403, {"Sec-Fetch-Site": "same-site"}, id="all", proof=proof)
    await post(operator, "/api/outbox.drop?id=all", 401)
    await operator.page(f"/do/outbox.drop?id=all&proof={proof}", 404)
    async with operator.http.get("/api/outbox.drop?id=all", headers={"Authorization": f"Bearer {TOKEN}"}) as response:
        assert response.status == 405
    assert len(await operator.api("outbox.list")) == 1

    await post(operator, "/sign-out", 303, proof=proof)
    async with operator.http.get("/", cookies=signed_in.cookies) as response:
        assert response.status == 401 and "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


async def test_bad_parameters_are_named(operator):
    await operator.start()
    for method, status, params, named in (
        ("sessions.lsit", 404, {}, 'Did you mean "sessions.list"'),
        ("sessions.list", 400, {"limt": 1}, 'Did you mean "limit"'),
        ("sessions.list", 400, {"limit": 10**9}, "limit: should be less than or equal to 1000"),
        ("sessions.show", 404, {"key": "nobody"}, "There is no session"),
        ("sessions.show", 400, {"key": "a\0"}, "NUL"),
        ("sessions.show", 400, {"key": "\ud800"}, "no JSON object"),
        ("outbox.retry", 404, {"id": "9" * 5000}, "There is no dead letter"),
        ("outbox.retry", 404, {"id": ""}, "There is no dead letter"),
        ("approvals.decide", 400, {"id": "x", "decision": "maybe"}, "decision: should be 'allow-once'"),
    ):
        assert named in (await operator.api(method, status, **params))["error"]
    assert "key: is missing" in await operator.page("/session", 400)
    assert "That is not JSON" in await submit(operator, "sessions.plugin_patch", **{"patch.json": "{"})


async def test_names_and_messages_are_shown_as_text(operator):
    channel = Unreliable(dm_policy="pairing", allow_senders=[HOSTILE])
    bot = await operator.start(billing([]), channel=channel)
    await bot.say("hello", Sender("stranger", name=HOSTILE))
    channel.refuse(HOSTILE)
    await bot.say(HOSTILE, HOSTILE, message_id=HOSTILE)
    channel.error = None
    bot.model.script(ToolUse("refund", {"order": HOSTILE}))
    await bot.say("refund", "owner")
    await operator.api("cron.add", id="job", name=HOSTILE, prompt=HOSTILE, every_seconds=3600)
    (letter,), key = await operator.api("outbox.list"), f"test:{HOSTILE}"
    (story,) = await operator.api("why", chat=HOSTILE)

    listings = [(group, "list") for group in ("pairing", "approvals", "sessions", "outbox")]
    for command in (*listings, ("why", HOSTILE), ("outbox", "show", letter["id"]), ("sessions", "show", key)):
        for output in (await operator.run(*command), await operator.run(*command, "--json")):
            assert "[red]" in output and not re.search("[\x1b\u202e]", output), command
    assert "\x1b" not in await operator.run("sessions", "show", HOSTILE, exit_code=1)

    details = (f"trace?id={story['id']}", f"letter?id={letter['id']}", f"session?key={quote(key)}")
    for path in ("events", "sessions", "approvals", "pairing", "letters", "cron", *details):
        html = await operator.page(f"/{path}")
        shown = re.sub("<input[^>]*>", "", html)
        assert "&lt;img src=x" in shown and "<img" not in html and not re.search("[\x1b\u202e]", shown), path


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_the_charts_count_events_and_time_replies(operator):
    bot = await operator.start()
    for sender in "abc":
        await bot.say("hello", sender)
    await bot.say("chatter", chat="team", addressed=False)
    busy = [bucket for bucket in await operator.api("traffic", span="hour") if bucket["events"]]
    assert sum(bucket["events"] for bucket in busy) == 4 and 0 < busy[0]["median_ms"] <= busy[0]["p95_ms"]
    assert "4 events" in await operator.page("/")


async def test_jobs_are_managed_by_form(operator):
    bot = await operator.start()
    job = {"id": "tea", "every_seconds": "3600", "to": "test:user", "message": "Tea\r\ntime", "prompt": ""}
    assert "the account and the chat" in await submit(operator, "cron.add", **job | {"to": "user"})
    assert await submit(operator, "cron.add", **job) == "Saved."
    await submit(operator, "cron.edit", id="tea", enabled="False")
    assert "paused" in await operator.page("/cron?edit=tea")
    await submit(operator, "cron.run", id="tea")
    await bot.settled()
    assert bot.replies == ["Tea\ntime"]
    assert await submit(operator, "cron.remove", id="tea") == "Removed job tea."
    assert await operator.api("cron.list") == []


async def test_an_edit_of_a_jobs_thread_keeps_its_chat(operator):
    await operator.start()
    await operator.api("cron.add", id="tea", every_seconds=3600, to="test:user", message="Tea")
    edited = await operator.api("cron.edit", id="tea", thread="5")
    assert edited["to"] == {"account_id": "test", "chat_id": "user", "thread_id": "5"}


async def test_a_plugin_that_clashes_with_a_running_one_stays_off(operator):
    for name in ("one", "two"):
        head = f'from chatspan.sdk import Plugin\nplugin = Plugin("{name}")\n'
        (operator.folder / f"{name}.py").write_text(head + "@plugin.command\nasync def ticket(text, ctx): ...")
    plugins = {"one": {"path": "one.py"}, "two": {"path": "two.py", "enabled": False}}
    operator.configure(admin={"token": TOKEN, "port": 0}, plugins=plugins)
    async with Gateway(channels=[MemoryChannel(owners=["owner"])], config=operator.config) as gateway:
        await operator.connect(gateway)
        assert '"ticket" exists already' in (await operator.api("plugins.enable", 400, name="two"))["error"]
    assert list(Gateway(config=operator.config).setup.registry.plugins) == ["one"]


async def test_a_plugin_is_switched_off_and_on(operator):
    (operator.folder / "extra.py").write_text('from chatspan.sdk import Plugin\nplugin = Plugin("extra")')
    operator.configure(admin={"token": TOKEN, "port": 0}, plugins={"extra": {"path": "extra.py"}})
    async with Gateway(channels=[MemoryChannel(owners=["owner"])], config=operator.config) as gateway:
        await operator.connect(gateway)
        assert await submit(operator, "plugins.disable", name="extra") == "Disabled extra."
        assert not gateway.setup.registry.plugins and "Enable" in await operator.page("/plugins")
        await operator.api("plugins.enable", name="extra")
        assert next(each for each in await operator.api("plugins.list") if each["name"] == "extra")["loaded"]
        assert 'Did you mean "extra"' in (await operator.api("plugins.enable", 400, name="extar"))["error"]
