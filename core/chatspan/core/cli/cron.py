"""`chatspan cron`. It works on the store, so a running gateway follows at once and a stopped one at its start."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

import click

from chatspan.sdk import Address, Job, Schedule

from ..config import Config
from ..schedule.jobs import Jobs, edits
from ..schedule.times import written
from ..store import Store
from .options import with_store
from .output import json_option, print_json, print_table, say, styled

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.strip().lower()):
        return float(match[1]) * _UNITS[match[2]]
    raise click.BadParameter("write a number and a unit, such as 90s, 15m, 2h or 1d")


def _address(ctx: click.Context, param: click.Parameter, text: str | None) -> Address | None:
    if text is None:
        return None
    account, _, chat = text.strip().partition(":")
    if not (account and chat):
        raise click.BadParameter("write the account and the chat's id, such as telegram:42")
    return Address(account, chat, ctx.params.get("thread"))


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--name", help="A name to know it by."),
        click.option("--agent", "agent_id", help="The agent for --prompt, if not the default."),
        click.option("--thread", is_eager=True, help="A thread or topic of that chat."),
        click.option("--to", callback=_address, metavar="ACCOUNT:CHAT", help="Where it delivers."),
        click.option("--message", help="Send this as it is."),
        click.option("--prompt", help="Run the agent on this."),
        click.option("--timezone", help="The zone of --cron and --at. By default, cron.timezone."),
        click.option("--at", help="One time, such as 2030-05-01T09:00."),
        click.option("--every", callback=_seconds, help="An interval, such as 15m."),
        click.option("--cron", "expression", help='A cron expression, such as "0 9 * * mon-fri".'),
    ):
        command = option(command)
    return command


def _with_jobs(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Calls `command(jobs, ...)`, with the options for a schedule as one `schedule`."""

    @with_store
    @functools.wraps(command)
    async def callback(store: Store, **options: Any) -> None:
        config: Config = click.get_current_context().params["source"].read()
        if options.pop("thread", None) and not options["to"]:
            raise click.UsageError("--thread goes with --to.")
        if "expression" in options:
            options["schedule"] = Schedule(
                cron=options.pop("expression"),
                every_seconds=options.pop("every"),
                at=options.pop("at"),
                timezone=options["timezone"] or config.cron.timezone,
            )
        try:
            await command(Jobs(store, config.channels, {"default", *config.agents}), **options)
        except ValueError as error:
            raise click.ClickException(str(error)) from None

    return callback


@click.group()
def cron() -> None:
    """Manage scheduled jobs."""


@cron.command("list")
@json_option
@_with_jobs
async def list_jobs(jobs: Jobs, as_json: bool) -> None:
    """List the jobs, the soonest first."""
    found = await jobs.list()
    if as_json:
        print_json([_whole(job) for job in found])
    else:
        headers = ("id", "name", "schedule", "next run", "to", "by", "last run", "text")
        print_table(headers, map(_row, found), "There are no jobs.")


@cron.command()
@_job_options
@click.option("--id", "id", default="", help="An id of your choice.")
@click.option("--as-owner", is_flag=True, help="Offer its agent the tools that are for owners only.")
@json_option
@_with_jobs
async def add(
    jobs: Jobs, as_json: bool, as_owner: bool, timezone: str | None, name: str | None, **fields: Any
) -> None:
    """Add a job: one of --cron, --every and --at, and one of --prompt and --message."""
    _report("Added", await jobs.add(Job(name=name or "", **fields), as_owner=as_owner), as_json)


@cron.command()
@click.argument("job_id")
@_job_options
@click.option("--enable/--disable", "enabled", default=None, help="Let it run, or pause it.")
@json_option
@_with_jobs
async def edit(
    jobs: Jobs, job_id: str, as_json: bool, schedule: Schedule, timezone: str | None, **fields: Any
) -> None:
    """Change what is given, and keep the rest."""
    changes = edits((await jobs.get(job_id)).schedule, schedule, timezone, **fields)
    _report("Changed", await jobs.update(job_id, **changes), as_json)


@cron.command()
@click.argument("job_id")
@_with_jobs
async def remove(jobs: Jobs, job_id: str) -> None:
    """Remove a job."""
    await jobs.remove(job_id)
    say(f"Removed job {job_id}.")


@cron.command()
@click.argument("job_id")
@_with_jobs
async def run(jobs: Jobs, job_id: str) -> None:
    """Queue one run now, for the gateway to do."""
    await jobs.run(job_id)
    say(f"Queued a run of job {job_id}.")


def _report(verb: str, job: Job, as_json: bool) -> None:
    if as_json:
        print_json(_whole(job))
    else:
        say(f"{verb} job {job.id}. Next run: {_next_run(job)}.")


def _whole(value: Any) -> Any:
    """With every key, also those at their defaults, so that a script can rely on them."""
    fields = getattr(value, "__struct_fields__", None)
    return {name: _whole(getattr(value, name)) for name in fields} if fields else value


def _next_run(job: Job) -> str:
    due = job.state.next_run_at_ms
    return written(due, job.schedule.timezone) if due else "none" if job.enabled else "disabled"


def _row(job: Job) -> tuple[object, ...]:
    schedule, state, text = job.schedule, job.state, " ".join((job.prompt or job.message or "").split())
    when = (
        f"every {schedule.every_seconds:.10g} s"
        if schedule.every_seconds
        else f"{schedule.cron or schedule.at} {schedule.timezone}"
    )
    to = job.to and ":".join(filter(None, (job.to.account_id, job.to.chat_id, job.to.thread_id)))
    last = (
        styled(f"{state.last_run_status}: {state.last_error}", "red")
        if state.last_error
        else state.last_run_status
    )
    return (
        job.id,
        job.name,
        when,
        _next_run(job),
        to,
        job.created_by,
        last,
        text if len(text) <= 60 else f"{text[:59]}…",
    )
