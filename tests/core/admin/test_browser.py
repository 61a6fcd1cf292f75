import asyncio

from selenium.webdriver.support.wait import WebDriverWait

from chatspan.core.admin.pages import PAGES
from chatspan.sdk import Sender
from chatspan.testing.model import ToolUse
from support.operating import TOKEN, Unreliable, billing, browser
from support.postgres import eventually

NAME = "<b id=bold>Eve</b>"


def operate(driver, url):
    def find(xpath):
        return WebDriverWait(driver, 30, 0.02).until(lambda _: driver.find_element("xpath", xpath))

    def click(label, within=""):
        find(f"{within}//*[self::a or self::button][normalize-space()='{label}']").click()

    def is_told(words):
        return find(f"//*[@role][contains(., '{words}')]")

    driver.get(f"{url}/pairing")
    find("//input[@name='token']").send_keys("not the token\n")
    is_told("That is not the token")
    find("//input[@name='token']").send_keys(f"{TOKEN}\n")

    assert find("//tbody//b").text == NAME
    click("Approve")
    is_told("Paired test:stranger")

    click("Approvals", "//nav")
    assert '"order": "7"' in find("//pre").text
    click("Allow once")
    is_told("Allowed.")

    click("Dead letters", "//nav")
    click("Retry")
    is_told("Queued 1 dead letter")

    click("Sessions", "//nav")
    click("test:blocker")
    click("Events", "//main")
    find("//a[contains(@class, 'pill')]").click()
    waterfall = find("//*[@id='waterfall']").text
    assert "message_received billing" in waterfall and "model test-model" in waterfall

    click("test:blocker")
    click("Delete")
    click("Yes, delete")
    is_told("Deleted test:blocker")

    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    for page in set(PAGES) - {"letter"}:
        driver.get(f"{url}/{page}?key=test:owner")
        assert driver.execute_script("return document.documentElement.scrollWidth") <= 360, page
    assert find("//header").value_of_css_property("border-bottom-style") == "solid"
    errors = [entry["message"] for entry in driver.get_log("browser")]
    assert [error for error in errors if "401" not in error] == []


async def test_an_operator_signs_in_pairs_approves_retries_and_opens_a_trace(operator, tmp_path):
    channel = Unreliable(dm_policy="pairing", allow_senders=["blocker"])
    bot = await operator.start(billing(refunded := []), channel=channel)
    await bot.say("hello", Sender("stranger", name=NAME))
    channel.refuse()
    await bot.say("for later", "blocker")
    channel.error = None
    bot.model.script(ToolUse("refund", {"order": "7"}), "Refunded.")
    await bot.say("refund it", "owner")

    def use_the_page():
        with browser(tmp_path / "profile") as driver:
            operate(driver, operator.url)

    await asyncio.to_thread(use_the_page)
    await eventually(lambda: {"for later", "Refunded."} <= set(bot.replies))
    assert refunded == ["7"]
    assert await bot.say("hello again", "stranger") == ["hello again"]
