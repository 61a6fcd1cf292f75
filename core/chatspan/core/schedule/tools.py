"""The `cron` and `spawn_subagent` tools."""

from typing import Annotated, Any, Literal

from pydantic import Field

from chatspan.core.plugins.scope import Scope
from chatspan.sdk import Context, Job, Schedule
from chatspan.sdk._due_times import MAX_INTERVAL_SECONDS
from chatspan.sdk.tools import FunctionTool, SourceContext, Tool, ToolSource, refusals_to_model

from .jobs import from_form
from .times import now_ms, written


class _CronTool(FunctionTool):
    def is_offered(self, ctx: Context) -> bool:
        """With nobody behind the run, `ctx.cron` would give the model everyone's jobs."""
        return ctx.on_behalf_of is not None and super().is_offered(ctx)


class ScheduleTools(ToolSource):
    """`cron` or `spawn_subagent`: the one that its entry point is named after."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        if context.name == "cron":
            self._tools: list[Tool] = [_CronTool(cron, kind="builtin")]
        else:
            self._tools = [FunctionTool(spawn_subagent, kind="builtin")]

    def tools(self, agent_id: str) -> list[Tool]:
        return self._tools


async def cron(
    ctx: Context,
    action: Literal["list", "add", "edit", "remove", "run"],
    id: str = "",
    name: str | None = None,
    message: str | None = None,
    prompt: str | None = None,
    at: str | None = None,
    in_seconds: Annotated[float, Field(gt=0, le=MAX_INTERVAL_SECONDS)] | None = None,
    every_seconds: float | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    enabled: bool | None = None,
) -> dict[str, Any]:
    """Manage this person's reminders and recurring jobs, which deliver to this chat; for an owner, all of its jobs.
    A job sends a `message` as it is, or has you act on a `prompt`, without this conversation.
    Give one of `at` ("2030-05-01T09:00"), `in_seconds`, `every_seconds` and `cron` ("0 9 * * mon-fri"), and
    the person's IANA `timezone` if you know it. Every result tells the time: list first, to learn the date."""
    jobs = ctx.cron
    zone = timezone or Scope.of(ctx).registry.config.cron.timezone
    with refusals_to_model():
        now = written(now_ms(), zone)
        old = Job(schedule=Schedule(timezone=zone))
        if in_seconds and not at:
            at = written(now_ms() + int(in_seconds * 1000) + 999, zone)  # rounded up to a whole second
        if action == "edit":
            old = next((job for job in await jobs.list() if job.id == id), old)
        # Models fill in what they mean to leave out with "" or 0.
        form = {"cron": cron, "every_seconds": every_seconds, "at": at, "message": message, "prompt": prompt}
        given = {key: value for key, value in form.items() if value}
        fields = from_form(old, name=name or None, enabled=enabled, timezone=timezone, **given)
        if action == "add":
            return {"now": now, "added": _shown(await jobs.add(Job(**fields)), ctx)}
        if action == "edit":
            return {"now": now, "edited": _shown(await jobs.update(id, **fields), ctx)}
        if action == "remove":
            await jobs.remove(id)
        elif action == "run":
            await jobs.run(id)
        return {"now": now, "timezone": zone, "jobs": [_shown(job, ctx) for job in await jobs.list()]}


async def spawn_subagent(
    ctx: Context, task: str, agent: str | None = None, model: str | None = None, thread: bool = False
) -> str:
    """Hand a task to a subagent, which works in the background and posts its result in this chat, or with
    `thread` in a new thread. It sees nothing of this conversation, so put all that it needs into `task`."""
    allowed = Scope.of(ctx).registry.config.subagents
    with refusals_to_model():
        agents = (*allowed.agents, ctx.agent_id)
        if agent and agent not in agents:
            raise ValueError(f"leave `agent` out, or choose one of {list(agents)}")
        if model and model not in allowed.models:
            raise ValueError(f"leave `model` out, or choose one of {list(allowed.models)}")
        key = await ctx.spawn_subagent(task, agent_id=agent, model=model, thread=thread)
    return f"Started {key}. It posts its result by itself, so do not wait for it."


def _shown(job: Job, ctx: Context) -> dict[str, Any]:
    """Without `last_error`, which is for the operator."""
    due = job.state.next_run_at_ms
    schedule = job.schedule
    fields = {
        "id": job.id,
        "name": job.name,
        "message": job.message,
        "prompt": job.prompt,
        "enabled": job.enabled,
        "cron": schedule.cron,
        "every_seconds": schedule.every_seconds,
        "timezone": schedule.timezone,
        "next_run": due and written(due, schedule.timezone),
        "last_run": job.state.last_run_status,
    }
    if ctx.on_behalf_of and job.created_by != ctx.on_behalf_of.id:
        fields["created_by"] = job.created_by or "the operator"
    return {name: value for name, value in fields.items() if value not in (None, "")}
