"""On every page that has a list, a real browser acts on the second row, and the first stays as it was."""

import asyncio

import pytest
from selenium.webdriver.support.wait import WebDriverWait

from chatspan.core import Gateway
from chatspan.sdk import Plugin
from chatspan.testing.harness import MemoryChannel
from chatspan.testing.model import ToolUse
from support.operating import TOKEN, Plan, Unreliable, billing, browser
from support.postgres import eventually

ROWS = "//tbody/tr"
CARDS = "//main/section"


class Page:
    """Selenium blocks, and the gateway shares the test's loop, so each step runs on a thread."""

    def __init__(self, driver, operator):
        self._driver, self._operator = driver, operator

    async def open(self, path):
        await asyncio.to_thread(self._open, path)

    async def text(self, xpath):
        return await asyncio.to_thread(lambda: self._find(xpath).text)

    async def press(self, label, within):
        """Return the words of the dialog that was confirmed, if one opened."""
        return await asyncio.to_thread(self._press, label, within)

    async def follow(self, xpath):
        await asyncio.to_thread(lambda: self._leave_by(self._find(xpath)))

    async def fill(self, xpath, text):
        await asyncio.to_thread(lambda: self._find(xpath).clear() or self._find(xpath).send_keys(text))

    def _find(self, xpath):
        return WebDriverWait(self._driver, 30, 0.02).until(lambda driver: driver.find_element("xpath", xpath))

    def _open(self, path):
        self._driver.get(self._operator.url + path)
        for field in self._driver.find_elements("name", "token"):
            field.send_keys(TOKEN)
            self._leave_by(self._find("//button"))
        ids = self._driver.execute_script("return [...document.querySelectorAll('[id]')].map(each => each.id)")
        self.repeated_ids = len(ids) - len(set(ids))

    def _press(self, label, within):
        button, words = self._find(f"{within}//button[normalize-space()='{label}']"), None
        if button.get_attribute("popovertarget"):
            button.click()
            dialog = self._driver.find_element("css selector", ":popover-open")
            words = dialog.text
            button = dialog.find_element("xpath", ".//button[starts-with(., 'Yes')]")
        self._leave_by(button)
        return words

    def _leave_by(self, element):
        self._driver.execute_script("window.isOldPage = true")
        element.click()
        has_loaded = "return !window.isOldPage && document.readyState == 'complete'"
        WebDriverWait(self._driver, 30, 0.02).until(lambda driver: driver.execute_script(has_loaded))


def second(xpath):
    return f"({xpath})[2]"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def page(driver, operator):
    return Page(driver, operator)


async def test_jobs(operator, page):
    bot = await operator.start()
    first = await operator.api("cron.add", id="first", every_seconds=3600, message="One", to="test:ann")
    await operator.api("cron.add", id="second", name="<b>Tea</b>", every_seconds=7200, message="Two", to="test:bob")
    await page.open("/cron")
    await page.press("Run now", second(ROWS))
    await bot.settled()
    assert bot.replies == ["Two"]

    await page.press("Pause", second(ROWS))
    await page.follow(f"{second(ROWS)}//a")
    await page.fill("//section//textarea[@name='message']", "Changed")
    await page.press("Save", "//section")
    untouched, changed = await operator.api("cron.list")
    assert (untouched, changed["message"], changed["enabled"]) == (first, "Changed", False)

    dialog = await page.press("Remove", second(ROWS))
    assert await operator.api("cron.list") == [first]
    assert "<b>Tea</b> (second)" in dialog and "history of its runs" in dialog and not page.repeated_ids


async def test_pairing_requests_and_admissions(operator, page):
    bot = await operator.start(channel={"dm_policy": "pairing"})
    for sender in ("ann", "bob", "cy"):
        await bot.say("hello", sender)
    first, approved, _ = (await operator.api("pairing.list"))["requests"]
    await page.open("/pairing")
    await page.press("Approve", second(ROWS))
    await page.press("Turn down", second(ROWS))
    left = await operator.api("pairing.list")
    assert (left["requests"], [each["id"] for each in left["grants"]]) == ([first], [approved["sender_id"]])

    await page.press("Approve", ROWS)
    kept, revoked = (await operator.api("pairing.list"))["grants"]
    dialog = await page.press("Revoke", second(ROWS))
    assert (await operator.api("pairing.list"))["grants"] == [kept]
    assert f"sender test:{revoked['id']}" in dialog


async def test_a_chat_and_a_sender_with_one_id(operator, page):
    bot = await operator.start(channel={"dm_policy": "pairing", "group_policy": "allowlist"})
    await bot.say("/allow", "owner", "42")
    await bot.say("hello", "42")
    await page.open("/pairing")
    await page.press("Approve", ROWS)
    await page.press("Revoke", second(ROWS))
    assert (await operator.api("pairing.list"))["grants"] == [{"account_id": "test", "kind": "chat", "id": "42"}]


async def test_dead_letters(operator, page):
    bot = await operator.start(channel=(channel := Unreliable()))
    channel.refuse()
    for sender in ("ann", "bob", "cy"):
        await bot.say(f"for {sender}", sender)
    channel.error = None
    first, dropped, retried = await operator.api("outbox.list")
    await page.open("/letters")
    dialog = await page.press("Drop", second(ROWS))
    assert await operator.api("outbox.list") == [first, retried]
    assert "test:bob" in dialog and dropped["id"] in dialog and "erased" in dialog and not page.repeated_ids

    await page.follow(f"{second(ROWS)}//a")
    assert await page.text("//pre") == "for ann"
    await page.open("/letters")
    await page.press("Retry", second(ROWS))
    await eventually(lambda: bot.replies == ["for ann"])
    assert await operator.api("outbox.list") == [first]

    channel.refuse()
    await bot.say("not on the page yet", "dee")
    await page.press("Drop all", "//main")
    assert [each["place"] for each in await operator.api("outbox.list")] == ["test:dee"]


async def test_approvals(operator, page):
    bot = await operator.start(billing(refunded := []))
    for order in ("1", "2", "3", "4"):
        bot.model.script(ToolUse("refund", {"order": order}))
        await bot.say("refund it", "owner", f"shop-{order}")
    await page.open("/approvals")
    for label in ("Deny", "Allow once", "Always allow"):
        await page.press(label, second(CARDS))
    await eventually(lambda: sorted(refunded) == ["1", "2"])
    await page.press("Always allow", CARDS)
    first, _ = await operator.api("approvals.list")
    await page.press("Revoke", second(CARDS))
    assert await operator.api("approvals.list") == [first] and first["params"] == {"order": "4"}


@pytest.mark.parametrize("label", ["Reset", "Delete"])
async def test_sessions(operator, page, label):
    bot = await operator.start(billing())
    await bot.say("hello", "ann")
    await bot.say("hello", "bob")
    first = await operator.api("sessions.show", key="test:bob")
    await page.open("/sessions")
    await page.follow(f"{second(ROWS)}//a")
    dialog = await page.press(label, "//main")
    assert await operator.api("sessions.show", key="test:bob") == first
    assert [each["key"] for each in await operator.api("sessions.list") if each["plugin_extensions"]] == ["test:bob"]
    assert "test:ann" in dialog and "erased" in dialog


async def test_a_sessions_extensions(operator, page):
    other = Plugin("other")
    other.session_extension(Plan)

    @other.command
    async def plan(text, ctx) -> str:
        """Open a plan."""
        await ctx.set_session_extension(Plan())
        return "Opened."

    bot = await operator.start(billing(), other)
    await bot.say("hello", "ann")
    await bot.say("/plan", "ann")
    await page.open("/session?key=test:ann")
    await page.fill(second("//textarea"), '{"seats": 9}')
    await page.press("Save", second("//section[.//textarea]"))
    extensions = (await operator.api("sessions.show", key="test:ann"))["plugin_extensions"]
    assert {name: each["Plan"]["seats"] for name, each in extensions.items()} == {"billing": 1, "other": 9}


async def test_events(operator, page):
    bot = await operator.start()
    await bot.say("hello", "ann")
    await bot.say("hello", "bob")
    await page.open("/events")
    await page.follow(f"{second(ROWS)}//a")
    trace = await page.text("//main")
    assert "test:ann" in trace and "test:bob" not in trace
    await page.open("/trace?id=")
    assert "test:" not in await page.text("//main")


async def test_plugins(operator, page):
    for name in ("one", "two"):
        (operator.folder / f"{name}.py").write_text(f'from chatspan.sdk import Plugin\nplugin = Plugin("{name}")')
    plugins = {name: {"path": f"{name}.py"} for name in ("one", "two")}
    operator.configure(admin={"token": TOKEN, "port": 0}, plugins=plugins)

    async def loaded():
        return [each["name"] for each in await operator.api("plugins.list") if each["loaded"]]

    async with Gateway(channels=[MemoryChannel(owners=["owner"])], config=operator.config) as gateway:
        await operator.connect(gateway)
        await page.open("/plugins")
        dialog = await page.press("Disable", second("//section[.//button[.='Disable']]"))
        assert await loaded() == ["one"]
        assert "plugin two" in dialog and "session extensions" in dialog and not page.repeated_ids

        await page.press("Disable", "//main")
        await page.press("Enable", "//section[.//h2[starts-with(., 'two')]]")
        assert await loaded() == ["two"]
