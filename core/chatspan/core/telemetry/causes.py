"""Whether an outcome or a step is good or bad, and what to do about it. `why`, the metrics and the spans go by this."""

from typing import Literal, NamedTuple

from chatspan.core.base.outcomes import Code

Tone = Literal["good", "waiting", "quiet", "bad"]
"""`quiet` says that nothing was sent, and that this is as it was meant."""


class Meaning(NamedTuple):
    tone: Tone
    advice: str = ""
    """For the operator."""


_MEANINGS: dict[str, Meaning] = {
    Code.ANSWERED: Meaning("good"),
    Code.SILENT: Meaning("quiet", "The agent chose to say nothing."),
    Code.STOPPED: Meaning("quiet", "The turn was stopped, as by /stop."),
    Code.INTERRUPTED: Meaning("quiet", 'A newer message took its place, because queue = "interrupt".'),
    Code.TIMEOUT: Meaning("bad", "The subagent ran for longer than subagents.timeout_seconds."),
    Code.COMMAND: Meaning("good"),
    Code.ACTION: Meaning("good"),
    Code.TASK: Meaning("good"),
    Code.SENT: Meaning("good"),
    Code.WITHHELD: Meaning("quiet", "The job's message was not sent. The suppressed step says why."),
    Code.NO_MENTION: Meaning("quiet", "In a group the bot answers a mention or a reply to it. See `require_mention`."),
    Code.OBSERVED: Meaning("quiet", "Plugins were told of it. Only a message starts a turn."),
    Code.CLAIMED: Meaning("quiet", "That plugin took the message, so the agent did not run."),
    Code.BLOCKED: Meaning("quiet", "That plugin's before_agent_run handler stopped the run, or failed."),
    Code.CANCELLED: Meaning("quiet", "A plugin cancelled the reply. The suppressed step has its reason."),
    Code.SKIPPED: Meaning("quiet"),
    Code.DROPPED: Meaning("quiet", "An operator dropped this dead letter."),
    Code.NOT_PAIRED: Meaning("quiet", "The sender is a stranger. `chatspan pairing list` has their code, to approve."),
    Code.NOT_ADMITTED: Meaning("quiet"),
    Code.SET_ASIDE: Meaning("bad", "The adapter could not read this update, and went on with the next."),
    Code.ACCESS_LOST: Meaning("quiet", "The sender or the chat was shut out while it waited."),
    Code.OVER_LIMIT: Meaning("quiet", "That is a setting of the account. Owners have no limit on messages or tokens."),
    Code.BOT_LOOP: Meaning("quiet", "That is a setting of the account. Owners have no limit on messages or tokens."),
    Code.BACKLOG_FULL: Meaning("bad", "More messages were waiting in this chat than limits.session_backlog."),
    Code.CONTENT_WITHHELD: Meaning("bad", "The sender was told what to do. `chatspan doctor` checks the bot."),
    Code.TOO_OLD: Meaning("bad", "It was older than limits.max_age_hours when its turn came."),
    Code.CLAIM_FAILED: Meaning("bad", "A handler that must not be skipped crashed. The log has the error."),
    Code.GUARD_FAILED: Meaning(
        "bad", "A guard crashed or timed out, so the reply was held back. The log has the error."
    ),
    Code.REPLY_REFUSED: Meaning("bad"),
    Code.MODEL_FAILED: Meaning("bad", "The log has the provider's answer. `chatspan doctor` checks the model."),
    Code.AGENT_FAILED: Meaning("bad", "The log has the error."),
    Code.UNREADABLE: Meaning("bad", "Another version of chatspan may have written it."),
    Code.SESSION_UNREADABLE: Meaning("bad", "Run the version that wrote it, or `chatspan sessions reset` the session."),
    Code.FAILED: Meaning("bad", "The log has the error."),
}

_PLATFORM_CALLS = ("send", "edit", "delete", "react", "pin")


def meaning(code: str | None, otherwise: Tone = "good") -> Meaning:
    """Takes a `Code` or its stored value. `otherwise` is for a row with no code, or one from a later version."""
    return _MEANINGS.get(code or "") or Meaning(otherwise)


def tone_of_step(kind: str, name: str, verdict: str) -> Tone:
    """A trace's steps have no codes, so this goes by the fixed words that begin their names and verdicts."""
    if kind == "suppressed":
        # Its name is a `Suppression.outcome`.
        return "bad" if name.startswith(("refused", "failed")) else "quiet"
    if kind in _PLATFORM_CALLS:
        # Its name is the result. Its verdict is in the platform's own words, and so says nothing certain.
        if name == "sent":
            return "good"
        return "bad" if name in ("rejected", "unknown") else "waiting"
    if kind == "approval":
        return "waiting"
    if verdict.startswith(("failed", "timed out", "error")):
        return "bad"
    return "quiet" if verdict.startswith(("Block", "Cancel", "Handled", "not addressed")) else "good"
