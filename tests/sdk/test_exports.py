"""Adapters and plugins outside this repository import these names: removing one breaks them."""

import subprocess
import sys
from types import ModuleType

from chatspan import sdk, testing

PUBLIC = """
MAX_BUDGET_MS AddContext Address Agent AgentEnd AgentFinalize AgentReply AgentRun Attachment
AttachmentUnavailable BaseUrl Block Button Buttons Cancel Channel ChannelFatal ChannelSettings Chat ChatFields
ChatKind Checks Cleanup CleanupReason Compacted Compaction Connects Context Cron CronChanged Decision Delivery
DeliveryStatus Dispatch Downloads Drafts EditPrompt Edits ExecEnv ExecHost ExtensionFields File Finalize
Finding Findings ForModel GatewayEvent Handled Host HttpRequest HttpResponse Id InboundEvent Inbox Injection
Install InvalidEvent Job JobState Key Limits LlmInput LlmOutput MarkupRejected Media MediaKind MenuEntry Menus
Message MessageSending MessageSent MessageWrite ModelCallEnded ModelCallStarted ModelResolve NotSent Origin
PairingRequested Part PayloadSending Pins Plugin Presentation PromptBuild Rate Reactions Record Rejected Reply
ReplyPayload ReplyTo Requester RequireApproval Resolution Revise RouteHandler Rule Schedule Secret SendResult Sender
SenderFields SessionEnd SessionEndReason SessionReset SessionStart Settings SettingsError SubagentEnded
SubagentOutcome SubagentSpawned SubagentTarget Suppression Threads ToolCall ToolCallEnded ToolKind ToolRequest
ToolResult ToolSpec Trigger Turn TurnPrepare Typing Uploads Usage UsageState UseModel hooks markdown nearest
validate_settings
"""


def test_no_published_name_is_gone():
    assert set(PUBLIC.split()) <= set(sdk.__all__)


def test_the_export_list_is_all_that_is_public():
    public = {name for name in vars(sdk) if not name.startswith("_")}
    assert set(sdk.__all__) == public - {"models", "net", "programs", "skills", "tools"}  # imported only when used
    assert {name for name in sdk.__all__ if isinstance(getattr(sdk, name), ModuleType)} == {"hooks", "markdown"}


def test_importing_the_sdk_loads_no_gateway_and_no_client_library():
    script = "import sys, chatspan.sdk; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"chatspan.core", "chatspan.bridges", "aiohttp", "httpx", "discord", "telegram"} & {*loaded.split()}


def test_the_pytest_plugin_loads_nothing_of_chatspan_until_it_is_used():
    script = "import sys, pytest_chatspan; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"chatspan", "aiohttp", "pydantic"} & set(loaded)


def test_each_name_of_the_testing_package_can_be_imported():
    assert all(getattr(testing, name) for name in testing.__all__)
