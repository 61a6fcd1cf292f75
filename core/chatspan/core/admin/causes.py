"""What an outcome means, and what to do about it. `why`, the metrics and the spans all go by this."""

from typing import Literal

Tone = Literal["good", "waiting", "quiet", "bad"]

NOTHING_FOUND = (
    "No such event has reached chatspan, or it is older than limits.retention_days. If the ids are right and a message "
    "was sent, the platform did not pass it on: `chatspan doctor` checks for privacy mode, a missing intent and a "
    "leftover webhook."
)
RETRY = "It is a dead letter: `chatspan outbox retry {id}` tries again."

# By how an outcome starts. The first that matches counts.
_CAUSES: tuple[tuple[str, Tone, str], ...] = (
    ("not paired", "quiet", "The sender is a stranger. `chatspan pairing list` has their code, to approve."),
    ("set aside", "bad", "The adapter could not read this update, and went on with the next."),
    ("no mention", "quiet", "In a group the bot answers a mention or a reply to it. See `require_mention`."),
    ("observed", "quiet", "Plugins were told of it. Only a message starts a turn."),
    ("claimed", "quiet", "That plugin took the message, so the agent did not run."),
    ("blocked", "quiet", "That plugin's before_agent_run handler stopped the run, or failed."),
    ("cancelled_by", "quiet", "A plugin cancelled the reply. The suppressed step has its reason."),
    ("refused_by", "bad", "A guard crashed or timed out, so the reply was held back. The log has the error."),
    ("refused: inbound_claim", "bad", "A handler that must not be skipped crashed. The log has the error."),
    ("refused: the backlog", "bad", "More messages were waiting in this chat than limits.session_backlog."),
    ("refused: the platform withheld", "bad", "The sender was told what to do. `chatspan doctor` checks the bot."),
    ("refused: no longer", "quiet", "The sender or the chat was shut out while it waited."),
    ("over the", "quiet", "That is a setting of the account. Owners have no limit on messages or tokens."),
    ("skipped: too old", "bad", "It was older than limits.max_age_hours when its turn came."),
    ("skipped", "quiet", ""),
    ("withheld", "quiet", "The job's message was not sent. The suppressed step says why."),
    ("timeout", "bad", "The subagent ran for longer than subagents.timeout_seconds."),
    ("silent", "quiet", "The agent chose to say nothing."),
    ("stopped", "quiet", "The turn was stopped, as by /stop."),
    ("interrupted", "quiet", 'A newer message took its place, because queue = "interrupt".'),
    ("failed: the model", "bad", "The log has the provider's answer. `chatspan doctor` checks the model."),
    ("failed: it cannot be read", "bad", "Another version of chatspan may have written it."),
    ("failed: its journal cannot", "bad", "Another version of chatspan may have written it."),
    ("failed: its session cannot", "bad", "Run the version that wrote it, or `chatspan sessions reset` the session."),
    ("failed", "bad", "The log has the error."),
    ("refused", "bad", ""),
    ("dropped", "quiet", "An operator dropped this dead letter."),
)


def meaning(outcome: str, otherwise: Tone) -> tuple[Tone, str]:
    return next((cause[1:] for cause in _CAUSES if outcome.startswith(cause[0])), (otherwise, ""))


def tone_of_step(kind: str, name: str, verdict: str) -> Tone:
    if kind == "suppressed":
        return meaning(name, "quiet")[0]
    if kind in ("send", "edit", "delete", "react", "pin"):  # its verdict is in the platform's words
        return "good" if name == "sent" else "bad" if name in ("rejected", "unknown") else "waiting"
    if kind == "approval":
        return "waiting"
    if verdict.startswith(("failed", "timed out", "error")):
        return "bad"
    return "quiet" if verdict.startswith(("Block", "Cancel", "Handled", "not addressed")) else "good"
