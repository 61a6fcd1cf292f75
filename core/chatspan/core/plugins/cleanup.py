"""Running plugins' cleanup functions, and removing the state that they leave."""

from chatspan.core.store import Commit
from chatspan.sdk import Cleanup, CleanupReason, Context

from .scope import Scope

_BUDGET_MS = 5_000


async def clean_up(
    scope: Scope, ctx: Context, commit: Commit, reason: CleanupReason, plugin_id: str | None = None
) -> None:
    """Run the cleanup functions, and have `commit` remove the state. A restart removes nothing.

    Without `plugin_id`, this concerns every plugin in `ctx`'s session. With it, that plugin in every session.
    """
    for loaded in scope.registry.plugins.values():
        if plugin_id in (None, loaded.plugin.id):
            for function in loaded.plugin.declared.cleanups:
                handler = loaded.handler("cleanup", function, _BUDGET_MS)
                await scope.call(handler, Cleanup(reason, ctx.session_key), ctx, lambda _: None)
    if reason != "restart":
        column = "plugin_id" if plugin_id else "session_key"
        value = plugin_id or ctx.session_key
        commit.add(f"DELETE FROM extensions WHERE {column} = ?", value)
        commit.add(f"DELETE FROM injections WHERE {column} = ? AND state <> 'done'", value)
