"""The catalog: every hook, defined once. The runner, the reference page and the tests all read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from . import _events as events
from ._errors import SettingsError
from ._inbound import InboundEvent
from ._reply import Address
from ._results import (
    AddContext,
    Block,
    Cancel,
    EditPrompt,
    Finalize,
    Findings,
    Handled,
    RequireApproval,
    Revise,
    UseModel,
)
from ._settings import nearest

E = TypeVar("E")
R = TypeVar("R")


@dataclass(frozen=True, eq=False, slots=True)
class Hook(Generic[E, R]):
    """A hook whose handlers take an `E` and may return an `R`."""

    name: str
    kind: Literal["observe", "claim", "rewrite", "collect"]
    event: type[E]
    summary: str
    verdicts: tuple[type, ...] = ()
    """What a handler may return, besides `None` and a changed event."""
    changeable: tuple[str, ...] = ()
    """The fields that may differ in a changed event."""
    guard: bool = False
    """A handler's failure refuses the action."""
    conversation: bool = False
    """It needs `allow_conversation_access`."""
    injects: bool = False
    """`allow_prompt_injection = false` turns it off."""
    holds_stream: bool = False
    """A handler turns previews off unless it is marked `streaming`."""
    background: bool = False
    budget_ms: int = 15_000


def _observer(
    name: str, event: type[E], summary: str, *, conversation: bool = False, budget_ms: int = 30_000
) -> Hook[E, None]:
    return Hook(name, "observe", event, summary, conversation=conversation, budget_ms=budget_ms)


# fmt: off
inbound_claim: Hook[InboundEvent, Handled] = Hook(
    "inbound_claim", "claim", InboundEvent, "Answer an admitted event in the agent's place, or silence it.",
    (Handled,))
message_received = _observer(
    "message_received", InboundEvent, "An event was admitted, whether or not it is claimed or addressed.")
before_dispatch: Hook[events.Dispatch, events.Dispatch | Cancel] = Hook(
    "before_dispatch", "rewrite", events.Dispatch, "Readdress, reorder, add to or cancel a whole reply.",
    (Cancel,), ("to", "payloads"), guard=True, holds_stream=True)
reply_payload_sending: Hook[events.PayloadSending, events.PayloadSending | Cancel] = Hook(
    "reply_payload_sending", "rewrite", events.PayloadSending, "Change or cancel one payload.",
    (Cancel,), ("payload",), guard=True, holds_stream=True)
message_sending: Hook[events.MessageSending, events.MessageSending | Cancel] = Hook(
    "message_sending", "rewrite", events.MessageSending, "Change or cancel what one payload says.",
    (Cancel,), ("content",), guard=True, holds_stream=True)
reply_dispatch: Hook[events.Dispatch, Handled] = Hook(
    "reply_dispatch", "claim", events.Dispatch, "Deliver the final reply by the plugin's own means.",
    (Handled,), holds_stream=True)
message_sent = _observer(
    "message_sent", events.MessageSent, "A payload was finally delivered, or has finally failed.")

before_agent_reply: Hook[events.AgentReply, Handled] = Hook(
    "before_agent_reply", "claim", events.AgentReply, "Answer a turn without calling a model.",
    (Handled,), conversation=True)
before_model_resolve: Hook[events.ModelResolve, UseModel] = Hook(
    "before_model_resolve", "collect", events.ModelResolve, "Choose the provider or model; the first wins.",
    (UseModel,), conversation=True)
agent_turn_prepare: Hook[events.TurnPrepare, AddContext] = Hook(
    "agent_turn_prepare", "collect", events.TurnPrepare, "Add context, knowing the queued injections.",
    (AddContext,), injects=True)
heartbeat_prompt_contribution: Hook[events.PromptBuild, AddContext] = Hook(
    "heartbeat_prompt_contribution", "collect", events.PromptBuild, "Add context to a heartbeat run.",
    (AddContext,), injects=True)
before_prompt_build: Hook[events.PromptBuild, AddContext | EditPrompt] = Hook(
    "before_prompt_build", "collect", events.PromptBuild, "Add context, or edit the system prompt.",
    (AddContext, EditPrompt), injects=True)
before_agent_run: Hook[events.AgentRun, events.AgentRun | Block] = Hook(
    "before_agent_run", "rewrite", events.AgentRun, "Block the run, change its prompt, or take tools away.",
    (Block,), ("prompt", "tools"), guard=True, conversation=True)
llm_input = _observer("llm_input", events.LlmInput, "What a model is about to be sent.", conversation=True)
model_call_started = _observer("model_call_started", events.ModelCallStarted, "A model call begins.")
model_call_ended = _observer("model_call_ended", events.ModelCallEnded, "A model call has ended.")
llm_output = _observer("llm_output", events.LlmOutput, "What a model answered.", conversation=True)
before_agent_finalize: Hook[events.AgentFinalize, Revise | Finalize] = Hook(
    "before_agent_finalize", "collect", events.AgentFinalize, "Ask for another pass, or accept the answer.",
    (Revise, Finalize), conversation=True, holds_stream=True)
agent_end: Hook[events.AgentEnd, None] = Hook(
    "agent_end", "observe", events.AgentEnd, "A run has ended, also if it was blocked or failed.",
    conversation=True, background=True, budget_ms=30_000)

resolve_exec_env: Hook[events.ExecEnv, dict[str, str]] = Hook(
    "resolve_exec_env", "collect", events.ExecEnv, "Add variables for `exec`; per key, the last wins.", (dict,))
before_tool_call: Hook[events.ToolCall, events.ToolCall | Block | RequireApproval] = Hook(
    "before_tool_call", "rewrite", events.ToolCall, "Change, block or ask for approval of a tool call.",
    (Block, RequireApproval), ("params",), guard=True)
after_tool_call = _observer("after_tool_call", events.ToolCallEnded, "A tool call has ended, or was refused.")
tool_result_persist: Hook[events.MessageWrite, events.MessageWrite] = Hook(
    "tool_result_persist", "rewrite", events.MessageWrite, "Change a tool's result before it is kept or read.",
    (), ("message",), guard=True)
before_message_write: Hook[events.MessageWrite, events.MessageWrite | Block] = Hook(
    "before_message_write", "rewrite", events.MessageWrite, "Change or drop a message about to enter history.",
    (Block,), ("message",), guard=True)

session_start = _observer("session_start", events.SessionStart, "A session begins.")
before_reset = _observer("before_reset", events.SessionReset, "A session's history is about to be left behind.")
session_end = _observer("session_end", events.SessionEnd, "A session has ended.")
before_compaction: Hook[events.Compaction, AddContext] = Hook(
    "before_compaction", "collect", events.Compaction, "Add guidance for the summary of a long history.",
    (AddContext,))
after_compaction = _observer("after_compaction", events.Compacted, "A history was summarised.")

subagent_spawned = _observer("subagent_spawned", events.SubagentSpawned, "A child session was started.")
subagent_delivery_target: Hook[events.SubagentTarget, Address] = Hook(
    "subagent_delivery_target", "collect", events.SubagentTarget,
    "Say where a child's result goes when nothing else does; the first wins.", (Address,))
subagent_ended = _observer("subagent_ended", events.SubagentEnded, "A child session has ended.")
gateway_start = _observer("gateway_start", events.GatewayEvent, "The gateway is ready, or has reloaded.")
gateway_stop = _observer(
    "gateway_stop", events.GatewayEvent, "The gateway is stopping, or is about to reload.", budget_ms=5_000)
cron_changed = _observer("cron_changed", events.CronChanged, "A job was changed, scheduled, started or finished.")
before_install: Hook[events.Install, Findings | Block] = Hook(
    "before_install", "collect", events.Install, "Examine or block a staged plugin or skill.",
    (Findings, Block), guard=True)
channel_pairing_requested = _observer(
    "channel_pairing_requested", events.PairingRequested, "A stranger was given a pairing code.")
# fmt: on

CATALOG: Mapping[str, Hook[object, object]] = MappingProxyType(
    {name: value for name, value in globals().copy().items() if isinstance(value, Hook)}
)

_RETIRED = {
    "before_agent_start": '"before_model_resolve" and "before_prompt_build"',
    "subagent_spawning": '"subagent_spawned"',
    "deactivate": '"gateway_stop"',
}


def find(name: str) -> Hook[object, object]:
    """The hook of this name, or a `SettingsError` that says which was meant."""
    if name in CATALOG:
        return CATALOG[name]
    advice = f"Use {_RETIRED[name]}." if name in _RETIRED else nearest(name, CATALOG)
    raise SettingsError(f'There is no hook "{name}". {advice}')


if not TYPE_CHECKING:  # hidden, so that a misspelt hook stays a type error

    def __getattr__(name: str) -> object:
        try:
            return find(name)
        except SettingsError as error:
            raise AttributeError(str(error)) from None
