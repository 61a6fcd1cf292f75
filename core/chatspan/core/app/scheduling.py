"""Giving a runtime its schedule and its session tasks. Each registers its kinds of task with the kernel."""

from chatspan.core.admin.session_tasks.service import SessionTasks
from chatspan.core.schedule.service import Schedule

from .runtime import Runtime


def add_schedule(runtime: Runtime) -> Schedule:
    """Until it is opened and started, which a command never does, nothing in it runs by itself."""
    return Schedule(
        store=runtime.store,
        config=runtime.config,
        secrets=runtime.secrets,
        progress=runtime.progress,
        shutdown=runtime.shutdown,
        receiving=runtime.receiving,
        housekeeping=runtime.housekeeping,
        background=runtime.background,
        accounts=runtime.accounts,
        session_keys=runtime.session_keys,
        token_use=runtime.token_use,
        scopes=runtime.scopes,
        notes=runtime.notes,
        outbox=runtime.outbox,
        dispatcher=runtime.dispatcher,
        agents=runtime.agents,
        runner=runtime.runner,
        lifecycle=runtime.lifecycle,
        sessions=runtime.sessions,
        task_kinds=runtime.inbound.task_kinds,
        receivers=runtime.receivers,
        backlog=runtime.inbound.backlog,
        erasers=runtime.inbound.erasers,
    )


def add_session_tasks(runtime: Runtime) -> SessionTasks:
    return SessionTasks(
        store=runtime.store,
        secrets=runtime.secrets,
        shutdown=runtime.shutdown,
        accounts=runtime.accounts,
        session_keys=runtime.session_keys,
        outbox=runtime.outbox,
        lifecycle=runtime.lifecycle,
        sessions=runtime.sessions,
        erasers=runtime.inbound.erasers,
        task_kinds=runtime.inbound.task_kinds,
        on_linked_event=runtime.inbound.on_linked_event,
    )
