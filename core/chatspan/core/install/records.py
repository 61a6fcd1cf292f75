"""The store's record of the plugins that have run, by which their state is erased once they are disabled or removed."""

import logging

from chatspan.core.base.redaction import Secrets
from chatspan.core.plugins.cleanup import clean_up
from chatspan.core.plugins.registry import Registry
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store
from chatspan.core.store.scrubbing import scrub
from chatspan.sdk import SettingsError

log = logging.getLogger("chatspan")

_RECORD = """INSERT INTO plugins (plugin_id, cleanups, removed) VALUES (?, ?, ?)
    ON CONFLICT (plugin_id) DO UPDATE SET cleanups = excluded.cleanups, removed = 0"""
_CLAIM_CLEANUPS = "UPDATE plugins SET cleanups = 0 WHERE plugin_id = ? AND cleanups > 0 RETURNING plugin_id"
_MARK_REMOVED = "UPDATE plugins SET removed = 1 WHERE plugin_id = ? RETURNING plugin_id"
_FORGET = "DELETE FROM plugins WHERE plugin_id = ?"
_HAS_STATE = """SELECT 1 WHERE EXISTS (SELECT 1 FROM extensions WHERE plugin_id = ?)
    OR EXISTS (SELECT 1 FROM injections WHERE plugin_id = ?)"""


async def mark_removed(store: Store, plugin_id: str) -> bool:
    """Have the plugin's state erased at the next start or reload. Says whether the store knows the plugin."""
    return bool(await store.write(_MARK_REMOVED, plugin_id))


class PluginRecords:
    """Keeps the `plugins` table in step with the registry that is in force."""

    def __init__(self, store: Store, scopes: Scopes, secrets: Secrets) -> None:
        self._store = store
        self._scopes = scopes
        self._secrets = secrets

    async def sync(self) -> None:
        """Record the loaded plugins, and clean up after those that were disabled or removed meanwhile."""
        registry = self._scopes.plugins.value
        rows = await self._store.query("SELECT plugin_id, cleanups, removed FROM plugins")
        for plugin_id, loaded in registry.plugins.items():
            row = (plugin_id, len(loaded.plugin.declared.cleanups), 0)
            if row not in rows:
                await self._store.write(_RECORD, *row)
        leaving = await self.disabled_or_removed(registry)
        for plugin_id, _, _ in rows:
            if plugin_id in leaving:
                await self.dismiss(plugin_id)

    async def disabled_or_removed(self, registry: Registry) -> set[str]:
        """The plugins whose state is to be erased under this registry.

        One that is merely absent keeps its state: these may be the wrong settings, or only this node's.
        """
        rows = await self._store.query("SELECT plugin_id FROM plugins WHERE removed = 1")
        removed = {plugin_id for (plugin_id,) in rows}
        return (removed | registry.config.plugins.keys()) - registry.plugins.keys()

    async def dismiss(self, plugin_id: str) -> None:
        """Erase all that is stored for a plugin, and run its cleanup functions at most once.

        A disabled plugin is loaded for that purpose. One that has no table in the settings is never loaded.
        """
        scope = self._scopes.new()
        registry = scope.registry
        # This is committed first, so that a cleanup which kills the process cannot do so at every start.
        has_cleanups = await self._store.write(_CLAIM_CLEANUPS, plugin_id)
        is_disabled = plugin_id in registry.config.plugins and plugin_id not in registry.plugins
        if has_cleanups and is_disabled:
            scope.use(self._with_disabled(registry, plugin_id))
        commit = self._store.commit()
        await clean_up(scope, scope.context(), commit, "disable", plugin_id)
        had_state = await self._store.query(_HAS_STATE, plugin_id, plugin_id)
        await commit.add(_FORGET, plugin_id).apply()
        if not had_state:  # Scrubbing rebuilds SQLite's file, and holds up all writes meanwhile.
            await self._store.purge_deleted()
            return
        try:
            await scrub(self._store)
        except ValueError as error:
            log.warning('The state of plugin "%s" is not wholly erased. %s', plugin_id, error)

    def _with_disabled(self, registry: Registry, plugin_id: str) -> Registry:
        """The registry with this plugin loaded as well, or as it is if the plugin does not load."""
        try:
            alone = Registry.of_one(plugin_id, registry.config, registry.base_dir, registry.in_code)
        except SettingsError as error:
            log.warning("A disabled plugin's cleanup did not run, though its state is removed. %s", error)
            return registry
        loaded = alone.plugins[plugin_id]
        self._secrets.learn(loaded.config)
        return registry.with_plugin(loaded)
