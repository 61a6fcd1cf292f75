"""What became of an event or a task. Code goes by `Outcome.code`; only people read the sentence."""

from enum import StrEnum

import msgspec


class Code(StrEnum):
    """The values are stored, so they never change."""

    ANSWERED = "answered"
    SILENT = "silent"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    TIMEOUT = "timeout"
    COMMAND = "command"
    ACTION = "action"
    TASK = "task"
    SENT = "sent"
    WITHHELD = "withheld"

    NO_MENTION = "no_mention"
    OBSERVED = "observed"
    CLAIMED = "claimed"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    DROPPED = "dropped"

    NOT_PAIRED = "not_paired"
    NOT_ADMITTED = "not_admitted"
    SET_ASIDE = "set_aside"
    ACCESS_LOST = "access_lost"
    OVER_LIMIT = "over_limit"
    BOT_LOOP = "bot_loop"
    BACKLOG_FULL = "backlog_full"
    CONTENT_WITHHELD = "content_withheld"
    TOO_OLD = "too_old"

    CLAIM_FAILED = "claim_failed"
    GUARD_FAILED = "guard_failed"
    REPLY_REFUSED = "reply_refused"
    MODEL_FAILED = "model_failed"
    AGENT_FAILED = "agent_failed"
    UNREADABLE = "unreadable"
    SESSION_UNREADABLE = "session_unreadable"
    FAILED = "failed"


_WORDING = {
    Code.COMMAND: "command {detail}",
    Code.ACTION: "action {detail}",
    Code.TASK: "{detail}",
    Code.NO_MENTION: "no mention",
    Code.CLAIMED: "claimed by {by}",
    Code.BLOCKED: "blocked by {by}",
    Code.CANCELLED: "cancelled_by_{detail}_hook",
    Code.NOT_PAIRED: "not paired",
    Code.NOT_ADMITTED: "{detail}",
    Code.SET_ASIDE: "set aside: {detail}",
    Code.ACCESS_LOST: "refused: no longer admitted ({detail})",
    Code.OVER_LIMIT: "over the sender's limit: {detail}",
    Code.BOT_LOOP: "over the limit: max_bot_turns",
    Code.BACKLOG_FULL: "refused: the backlog is full",
    Code.CONTENT_WITHHELD: "refused: the platform withheld its content",
    Code.TOO_OLD: "skipped: too old",
    Code.CLAIM_FAILED: "refused: inbound_claim failed by {by}",
    Code.GUARD_FAILED: "refused_by_{detail}_hook",
    Code.REPLY_REFUSED: "{detail}",
    Code.MODEL_FAILED: "failed: the model failed ({detail})",
    Code.AGENT_FAILED: "failed: the agent failed ({detail})",
    Code.UNREADABLE: "failed: {detail}",
    Code.SESSION_UNREADABLE: "failed: {detail}",
}
"""Any other outcome reads as its code, followed by a colon and the detail if there is one."""


class Outcome(msgspec.Struct, frozen=True, gc=False):
    code: Code
    by: str = ""
    """The id of the plugin that caused it."""
    detail: str = ""
    """What the code leaves open, such as a hook's name or an error's type. It holds no message text and no secret."""

    def __str__(self) -> str:
        if wording := _WORDING.get(self.code):
            return wording.format(by=self.by, detail=self.detail)
        return f"{self.code}: {self.detail}" if self.detail else str(self.code)


ANSWERED = Outcome(Code.ANSWERED)
SILENT = Outcome(Code.SILENT)
STOPPED = Outcome(Code.STOPPED)
INTERRUPTED = Outcome(Code.INTERRUPTED)
