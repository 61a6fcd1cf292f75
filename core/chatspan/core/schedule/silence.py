"""How an agent says that a run without a message has nothing to report."""

from chatspan.core.agent.run import Run
from chatspan.core.base.outcomes import SILENT

MAY_BE_SILENT = "If there is nothing worth saying, answer NO_REPLY and nothing else."
_MARKERS = ("NO_REPLY", "HEARTBEAT_OK")
_AROUND_MARKERS = "*_`\"'.!"
"""Models put a marker in bold, in quotes or before a full stop."""


def drop_silence(run: Run) -> None:
    """An answer that is only a marker is silence. Any other is sent, without a marker at its end."""
    reply = run.reply
    if reply is None:
        return
    text = _without_last_markers(reply.text)
    if text == reply.text:
        return
    if run.last_words and not _without_last_markers(run.last_words):
        text = ""  # all before the marker was written beside tool calls, such as "Let me check."
    if reply.media or (text and not run.scope.registry.config.cron.silence_on_trailing_marker):
        run.reply = reply.replace(text=text)
    else:
        run.reply = None
        run.outcome = SILENT


def _without_last_markers(text: str) -> str:
    words = text.split()
    end = len(text)
    while words and words[-1].strip(_AROUND_MARKERS) in _MARKERS:
        end = text.rindex(words.pop(), 0, end)
    return text if end == len(text) else text[:end].rstrip()
