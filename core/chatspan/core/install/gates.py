"""The two gates of every install: the operator's policy, then `before_install`."""

import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.plugins.registry import Registry
from chatspan.core.plugins.runner import Refused
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store, store_at
from chatspan.sdk import Block, Install, SettingsError, hooks
from chatspan.sdk.programs import ProgramFailed, locate, minimal_environment, run_program

from .loading import LoadPlugins
from .staging import Stage

Mode = Literal["install", "update"]
T = TypeVar("T")


class _Answer(msgspec.Struct):
    decision: Literal["allow", "block"]
    reason: str = "it gave no reason"


@dataclass(frozen=True)
class Gates:
    """Whatever is staged passes `judge` before any of its code is built, imported or copied into place."""

    config: Config
    base_dir: Path
    stage: Stage
    scopes: Scopes | None
    """The plugins, if one of them handles `before_install`."""
    tell: Callable[[str], None]

    async def judge(self, install: Install) -> None:
        """Return only if both gates allow it."""
        if reason := await self._policy_objects(install) or await self._plugins_object(install):
            whose = f", which {install.dependency_of} needs," if install.dependency_of else ""
            raise SettingsError(f"{install.target_name}{whose} is blocked, and nothing was changed: {reason}")

    async def _policy_objects(self, install: Install) -> str | None:
        security = self.config.security
        if security.install_policy is None:
            return None
        try:
            output = await run_program(
                locate(security.install_policy, self.base_dir),
                seconds=security.install_policy_seconds,
                stdin=msgspec.json.encode(msgspec.structs.asdict(install)) + b"\n",
                env=minimal_environment(),
                cwd=self.base_dir,
            )
            answer = msgspec.json.decode(output, type=_Answer)
        except ProgramFailed as error:
            return f"security.install_policy {error}"
        except (msgspec.DecodeError, RecursionError):
            return (
                'security.install_policy answered neither {"decision": "allow"} '
                'nor {"decision": "block", "reason": "..."}.'
            )
        return None if answer.decision == "allow" else f"the install policy refuses it: {answer.reason}"

    async def _plugins_object(self, install: Install) -> str | None:
        if self.scopes is None:
            return None
        scope = self.scopes.new()
        try:
            results = await scope.collect(hooks.before_install, install, scope.context())
        except Refused as error:
            return str(error)
        for result in results:
            if isinstance(result, Block):
                return " ".join(filter(None, ["a plugin refuses it:", result.reason, result.message]))
            for message in result.messages:
                self.tell(scope.secrets.scrub(f"{result.severity}: {install.target_name}: {message}"))
        return None


@asynccontextmanager
async def open_gates(
    source: ConfigFile, origin: str, tell: Callable[[str], None], load: LoadPlugins, updating: str | None = None
) -> AsyncIterator[Gates]:
    """With a stage that is deleted afterwards. `tell` is given each finding."""
    secrets = Secrets()
    secrets.learn(origin)
    config = source.read(secrets)
    base_dir = source.base_dir
    try:
        async with AsyncExitStack() as stack:
            stack.enter_context(secrets.kept_from_logs())
            root = stack.enter_context(tempfile.TemporaryDirectory(prefix="chatspan-"))
            scopes = None
            if config.plugins and _has_guards(config, base_dir, updating):
                store = await stack.enter_async_context(present_store(config, base_dir, serving=False))
                loaded = _load_guards(lambda each: load(each, base_dir, store, secrets), config, updating)
                stack.push_async_callback(loaded.close)
                scopes = loaded.scopes
            yield Gates(config, base_dir, Stage(Path(root), config.security.install_max_mb), scopes, tell)
    except (SettingsError, OSError) as error:
        raise SettingsError(secrets.scrub(str(error))) from None


def present_store(config: Config, base_dir: Path, *, serving: bool) -> Store:
    """The bot's store, or one in memory if no gateway has made it yet."""
    store = store_at(config.store, base_dir, serving=serving)
    if store.path and not store.path.exists():
        return store_at(":memory:", base_dir, serving=serving)
    return store


def _has_guards(config: Config, base_dir: Path, updating: str | None) -> bool:
    """Whether a plugin handles `before_install`. If none does, neither the store nor the accounts are needed."""
    registry = _load_guards(lambda each: Registry(each, base_dir), config, updating)
    return hooks.before_install in registry.handlers


def _load_guards(load: Callable[[Config], T], config: Config, updating: str | None) -> T:
    """A plugin that cannot be loaded may be a guard, so it blocks the installation."""
    try:
        try:
            return load(config)
        except SettingsError:
            if updating is None:
                raise
        # If all is well without the plugin that is being updated, the update may be its repair.
        others = {name: table for name, table in config.plugins.items() if name != updating}
        return load(config.model_copy(update={"plugins": others}))
    except SettingsError as error:
        raise SettingsError(
            f"{error}\nNothing is installed until every enabled plugin can judge it. Fix that first, or use "
            "`chatspan plugins disable`."
        ) from None
