"""What makes a job valid, whether it comes from the settings, a command, a plugin or the agent."""

from chatspan.sdk import Job

from .times import next_due, now_ms

MAX_TEXT_CHARS = 20_000
MAX_NAME_CHARS = 200


def check(job: Job) -> None:
    """Raise `ValueError` if the job's schedule or text is wrong."""
    next_due(job.schedule, now_ms())
    text = job.prompt or job.message or ""
    if (job.prompt and job.message) or not text.strip():
        raise ValueError("a job has either a `prompt` for the agent or a `message` to send as it is")
    if job.message and job.to is None:
        raise ValueError("a job with a `message` needs a chat to send it `to`")
    if len(text) > MAX_TEXT_CHARS or len(job.name) > MAX_NAME_CHARS:
        raise ValueError(f"a job's text holds at most {MAX_TEXT_CHARS:,} characters, and its name {MAX_NAME_CHARS}")
