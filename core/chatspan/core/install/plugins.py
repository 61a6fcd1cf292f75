"""Installing, updating and removing a plugin: a file that is copied beside the settings, or a package."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.config.importing import beside
from chatspan.sdk import Install, SettingsError

from .dependencies import gather, installed, name_of, read_project
from .gates import Gates, Mode, open_gates, present_store
from .installer import Installer, Package
from .loading import LoadPlugins, Trial, TryOut
from .records import mark_removed
from .staging import Stage, delete, is_git_url, local_path, placed
from .tables import drop_table, plugin_tables, require_file, set_keys, table_of

GROUP = "chatspan.plugins"
_LOOKS_LIKE_A_FILE = re.compile(r"[/\\]|^[.~]|\.(py|whl|zip|gz|tgz|tar|bz2|xz)$")
_URL_CREDENTIALS = re.compile(r"(?<=http://)[^/]*@|(?<=https://)[^/]*@")


async def install(
    source: ConfigFile,
    origin: str | None,
    tell: Callable[[str], None],
    load: LoadPlugins,
    try_out: TryOut,
    updating: str | None = None,
) -> list[Trial]:
    """The plugins that it brought. `updating` names one whose code is replaced, from its `source` by default."""
    require_file(source)
    if updating:
        table_of(source, updating)
        origin = origin or source.read().plugins[updating].source
    origin = (origin or "").strip()
    if not origin:
        raise SettingsError(f"Say where to get it: chatspan plugins update {updating or 'NAME'} SOURCE")
    async with open_gates(source, origin, tell, load, updating) as gates:
        return await _Installation(source, gates, try_out, origin, updating).run()


async def remove(source: ConfigFile, name: str, load: LoadPlugins) -> bool:
    """Drop its table. Its code is deleted only if `install` put it there; the result says whether it was."""
    table = table_of(source, name)
    points = entry_points(group=GROUP)
    secrets = Secrets()
    config = None
    with suppress(SettingsError):  # settings that cannot be read must not hinder it
        config = source.read(secrets)
    drop_table(source, name)  # first, since a plugin that stays must keep its state
    if config:
        with suppress(SettingsError):  # nor must a running gateway
            await _erase_state(name, config, source.base_dir, secrets, load)
    if not table.get("source"):
        return False
    if path := table.get("path"):
        if is_ours := Path(path).parent == Path("plugins") and Path(path).stem == name:
            delete(source.base_dir / path)
        return is_ours
    package = points[name].dist if name in points.names else None
    if not package or package.name == "chatspan":
        return False
    if plugin_tables(source).keys() & package.entry_points.select(group=GROUP).names:
        return False  # another of its plugins is in use
    with tempfile.TemporaryDirectory(prefix="chatspan-") as root:
        await Installer(Stage(Path(root), 0)).uninstall(package.name)
    return True


async def _erase_state(name: str, config: Config, base_dir: Path, secrets: Secrets, load: LoadPlugins) -> None:
    """Have its state removed. If no gateway has it in memory, this is also the last chance for its cleanups."""
    async with present_store(config, base_dir, serving=False) as store:
        if not await mark_removed(store, name) or store.shared:
            return
    off = {name: config.plugins[name].model_copy(update={"enabled": False})}
    with secrets.kept_from_logs():
        async with present_store(config, base_dir, serving=True) as store:  # which a running gateway refuses
            rest = config.model_copy(update={"plugins": config.plugins | off})
            await load(rest, base_dir, store, secrets).plugin_records.dismiss(name)


class _Installation:
    """One `install` or `update`. Nothing outside the stage changes until all has passed the gates and a trial."""

    def __init__(self, source: ConfigFile, gates: Gates, try_out: TryOut, origin: str, updating: str | None) -> None:
        self._source = source
        self._gates = gates
        self._try_out = try_out
        self._origin = origin
        self._updating = updating
        self._mode: Mode = "update" if updating else "install"
        self._name = ""
        """As the gates were told it."""

    async def run(self) -> list[Trial]:
        origin = self._origin
        stage = self._gates.stage
        if not (is_git_url(origin) or _LOOKS_LIKE_A_FILE.search(origin)):
            return await self._by_name()
        staged = await stage.fetch(origin)
        if not is_git_url(origin):
            self._origin = str(local_path(origin))
        if staged.suffix == ".whl" and staged.is_file():
            package = Installer(stage).wheel(staged)
            await self._judge(package.distribution.name, package.folder)
            return await self._add_package(package)
        if (staged / "pyproject.toml").is_file() or (staged / "setup.py").is_file():
            name, build_needs = read_project(staged)
            await self._judge(name, staged)
            tools = await gather(build_needs, self._fetch_dependency)
            return await self._add_package(await Installer(stage).build(staged, tools))
        if staged.suffix == ".py" or (staged / "__init__.py").is_file():
            return [await self._add_file(staged)]
        raise SettingsError(
            f"{staged.name} is no plugin: give a .py file, a wheel, or a folder with pyproject.toml or __init__.py."
        )

    async def _by_name(self) -> list[Trial]:
        path = next(filter(os.path.exists, (self._origin, f"{self._origin}.py")), None)
        if path and not self._updating:
            raise SettingsError(
                f"{self._origin} may mean a path here or a published package. Write ./{path} for the path, "
                f"or '{self._origin}>0' for the package."
            )
        try:
            wanted = Requirement(self._origin)
        except InvalidRequirement:
            wanted = None
        if wanted is None or wanted.url:
            raise SettingsError(f"{self._origin} is not a path, a git URL or a package's name, such as name==1.2.")
        package = await Installer(self._gates.stage).download(f"{wanted.name}{wanted.specifier}")
        await self._judge(package.distribution.name, package.folder)
        return await self._add_package(package, wanted.extras)

    async def _judge(self, name: str, staged: Path) -> None:
        self._name = name
        await self._gates.judge(Install("plugin", name, str(staged), self._mode))

    async def _fetch_dependency(self, requirement: str) -> Package:
        package = await Installer(self._gates.stage).download(requirement)
        name = package.distribution.name
        mode: Mode = "update" if name_of(package.distribution) in installed() else "install"
        await self._gates.judge(Install("plugin", name, str(package.folder), mode, self._name))
        return package

    async def _add_file(self, staged: Path) -> Trial:
        await self._judge(staged.name.removesuffix(".py"), staged)
        trial = await self._try_out(self._source, staged, ())
        path = Path("plugins", trial.name + (".py" if staged.is_file() else ""))
        target = self._source.base_dir / path
        table = self._gates.config.plugins.get(trial.name)
        is_there = table and table.path and beside(self._source.base_dir, table.path).exists()
        self._check([trial], is_there=bool(is_there))
        if target.resolve() == Path(self._origin).resolve():
            self._record(trial, path, None)  # the operator's own copy, which `remove` must spare
        elif target.exists() and not (self._updating and table and table.path == path):
            raise SettingsError(f"{target} is in the way. Move it, or install that file.")
        else:
            with placed(staged, target):
                self._record(trial, path, self._origin)
        return trial

    async def _add_package(self, package: Package, extras: set[str] | None = None) -> list[Trial]:
        about = package.distribution
        points = entry_points(group=GROUP)
        before = installed()
        names = sorted(about.entry_points.select(group=GROUP).names)
        if not names or name_of(about) == "chatspan":
            raise SettingsError(f'The package {about.name} is no plugin: it needs an entry point in "{GROUP}".')
        for name in set(names) & points.names:
            if (holder := points[name].dist) and name_of(holder) != name_of(about):
                raise SettingsError(f'{holder.name} already provides a plugin "{name}". Remove that first.')
        wanted = Requirement(about.name)
        wanted.extras = extras or set()
        packages = await gather([wanted], self._fetch_dependency, package)
        trials = [await self._try_out(self._source, name, [each.folder for each in packages]) for name in names]
        tables = [self._gates.config.plugins.get(name) for name in names]
        self._check(trials, is_there=any(each and (each.path or name_of(about) in before) for each in tables))
        installer = Installer(self._gates.stage)
        try:
            await installer.install(packages)
            for trial in trials:
                self._record(trial, None, self._origin)
        except BaseException:
            brought = [name_of(each.distribution) for each in packages]
            if added := [name for name in brought if name not in before]:
                with suppress(SettingsError):
                    await installer.uninstall(*added)
            raise
        return trials

    def _check(self, trials: list[Trial], *, is_there: bool) -> None:
        names = [trial.name for trial in trials]
        if is_there and not self._updating:
            raise SettingsError(f"{names[0]} is installed already. Use: chatspan plugins update {names[0]}")
        if self._updating and self._updating not in names:
            raise SettingsError(f'That is the plugin "{names[0]}", not "{self._updating}". Nothing was changed.')
        for trial in trials:
            table = self._gates.config.plugins.get(trial.name)
            if trial.lacks and table and table.enabled:  # switching it off unasked could take a guard away
                raise SettingsError(
                    f"Nothing was changed, since it would stop the start. {trial.lacks}\n"
                    "Fix that, or disable the plugin first."
                )

    def _record(self, trial: Trial, path: Path | None, origin: str | None) -> None:
        kept = origin and _URL_CREDENTIALS.sub("", origin).replace("${", "$${")
        keys: dict[str, object] = {"path": path and path.as_posix(), "source": kept}
        if trial.lacks:
            keys["enabled"] = False
        set_keys(self._source, trial.name, keys)
