"""`chatspan cron`. It works on the store, so a running gateway follows at once and a stopped one at its start."""

import re
from collections.abc import Callable
from typing import Any

import click

from chatspan.core.admin.cron import listing, remove, run
from chatspan.core.schedule.entry import Entry
from chatspan.core.schedule.jobs import Jobs, from_form
from chatspan.core.schedule.times import written
from chatspan.core.store import Store
from chatspan.sdk import Job, Schedule

from .options import action, source_in_use, with_store
from .output import json_option, print_json, print_table, say, styled

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.strip().lower()):
        return float(match[1]) * _UNITS[match[2]]
    raise click.BadParameter("write a number and a unit, such as 90s, 15m, 2h or 1d")


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--name", help="A name to know it by."),
        click.option("--agent", "agent_id", help="The agent for --prompt, if not the default."),
        click.option("--thread", help="A thread or topic of that chat."),
        click.option("--to", metavar="ACCOUNT:CHAT", help="Where it delivers, such as telegram:42."),
        click.option("--message", help="Send this as it is."),
        click.option("--prompt", help="Run the agent on this."),
        click.option("--timezone", help="The zone of --cron and --at. By default, cron.timezone."),
        click.option("--at", help="One time, such as 2030-05-01T09:00."),
        click.option("--every", "every_seconds", callback=_seconds, help="An interval, such as 15m."),
        click.option("--cron", help='A cron expression, such as "0 9 * * mon-fri".'),
    ):
        command = option(command)
    return command


def _jobs(store: Store) -> Jobs:
    config = source_in_use().read()
    return Jobs(store, config.channels, {"default", *config.agents})


@click.group()
def cron() -> None:
    """Manage scheduled jobs."""


@cron.command("list")
@json_option
@with_store
async def list_jobs(store: Store, as_json: bool) -> None:
    """List the jobs, the soonest first."""
    jobs = await listing(store)
    if as_json:
        return print_json([_whole(job) for job in jobs])
    headers = ("id", "name", "schedule", "next run", "to", "by", "last run", "text")
    print_table(headers, map(_row, jobs), "There are no jobs.")


@cron.command()
@_job_options
@click.option("--id", default="", help="An id of your choice.")
@click.option("--as-owner", is_flag=True, help="Offer its agent the tools that are for owners only.")
@json_option
@with_store
async def add(store: Store, as_json: bool, as_owner: bool, **form: Any) -> None:
    """Add a job: one of --cron, --every and --at, and one of --prompt and --message."""
    blank = Job(schedule=Schedule(timezone=source_in_use().read().cron.timezone))
    job = Job(**from_form(blank, **form))
    _report("Added", await _jobs(store).add_entry(store.commit(), Entry(job, as_owner=as_owner)), as_json)


@cron.command()
@click.argument("job_id")
@_job_options
@click.option("--enable/--disable", "enabled", default=None, help="Let it run, or pause it.")
@json_option
@with_store
async def edit(store: Store, job_id: str, as_json: bool, **form: Any) -> None:
    """Change what is given, and keep the rest."""
    jobs = _jobs(store)
    changes = from_form((await jobs.entry(job_id)).job, **form)
    _report("Changed", await jobs.update(job_id, **changes), as_json)


action(cron, "remove ID", remove, "Remove a job.")
action(cron, "run ID", run, "Queue one run now, for the gateway to do.")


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
    if due:
        return written(due, job.schedule.timezone)
    return "none" if job.enabled else "disabled"


def _row(job: Job) -> tuple[object, ...]:
    schedule = job.schedule
    state = job.state
    seconds = schedule.every_seconds
    when = f"every {seconds:.10g} s" if seconds else f"{schedule.cron or schedule.at or '?'} {schedule.timezone}"
    to = job.to and ":".join(filter(None, (job.to.account_id, job.to.chat_id, job.to.thread_id)))
    last = styled(f"{state.last_run_status}: {state.last_error}", "red") if state.last_error else state.last_run_status
    text = " ".join((job.prompt or job.message or "").split())
    text = text if len(text) <= 60 else f"{text[:59]}…"
    return job.id, job.name, when, _next_run(job), to, job.created_by, last, text
