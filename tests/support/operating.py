"""What the tests of the operator's commands, API and page share."""

import os

from pydantic import BaseModel

from chatspan.sdk import Plugin, Rejected, RequireApproval, hooks
from chatspan.testing.harness import MemoryChannel
from support.programs import require

TOKEN = "an-operators-token-for-tests"


class Plan(BaseModel):
    tier: str = "free"
    seats: int = 1


class Unreliable(MemoryChannel):
    """Raises `error` for each send, while it is set."""

    def __init__(self, **settings):
        super().__init__(**{"dm_policy": "open", "owners": ["owner"], **settings})
        self.error = None

    def refuse(self, reason="Forbidden: bot was blocked by the user"):
        self.error = Rejected(reason)

    async def send(self, to, part):
        if self.error:
            raise self.error
        return await super().send(to, part)


def billing(refunded=None):
    """Keeps a `Plan` for each session, and has a tool that needs an approval."""
    plugin = Plugin("billing")
    plugin.session_extension(Plan)

    @plugin.on(hooks.message_received)
    async def open_plan(event, ctx):
        if await ctx.get_session_extension(Plan) is None:
            await ctx.set_session_extension(Plan())

    @plugin.tool
    async def refund(order: str) -> str:
        """Pay an order back."""
        refunded.append(order)
        return "refunded"

    @plugin.on(hooks.before_tool_call)
    async def ask_first(event, ctx):
        if event.tool_name == "refund":
            return RequireApproval("Refund an order", "It moves money.")

    return plugin


def browser(profile):

    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in (*flags.split(), "disable-sync", "disable-dev-shm-usage", f"user-data-dir={profile}"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver")))
