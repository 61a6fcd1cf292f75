"""Loading a plugin that has passed the gates, in a process of its own, before anything is changed for it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from chatspan.core.app.setup import InCode, Setup
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import PluginSettings
from chatspan.core.config.file import ConfigFile
from chatspan.core.config.importing import import_entry_point, import_file
from chatspan.core.install.loading import Trial
from chatspan.core.plugins.registry import find_plugin
from chatspan.sdk import Plugin, SettingsError
from chatspan.sdk.programs import ProgramFailed, run_program

LOAD_SECONDS = 120


async def try_out(source: ConfigFile, name_or_path: str | Path, packages: Sequence[Path] = ()) -> Trial:
    """`packages` are unpacked wheels, which come before what is installed."""
    path = os.pathsep.join(filter(None, [*map(str, packages), os.environ.get("PYTHONPATH")]))
    try:
        output = await run_program(
            [sys.executable, "-P", "-B", "-m", __name__, str(source.path), name_or_path],
            seconds=LOAD_SECONDS,
            env=os.environ | {"PYTHONPATH": path},
        )
        answer = msgspec.json.decode(output.rpartition("\0")[2], type=Trial | str)
    except ProgramFailed as error:
        answer = f"Loading it {error}"
    except msgspec.DecodeError:
        answer = "Loading it ended the process"
    if isinstance(answer, Trial):
        return answer
    if isinstance(name_or_path, Path):  # the stage is gone by the time that this is read
        answer = answer.replace(f"{name_or_path.name}: {name_or_path.parent}{os.sep}", "")
    raise SettingsError(f"The plugin does not load, so nothing was changed. {answer}")


def obstacle(source: ConfigFile, name: str, **keys: object) -> str | None:
    """What would stop the start once it is enabled with these keys, such as a name that another plugin has taken."""
    secrets = Secrets()
    config = source.read(secrets).for_one_turn(None)

    def fault(enabled: bool) -> str | None:
        table = config.plugins.get(name, PluginSettings()).model_copy(update=keys | {"enabled": enabled})
        whole = config.model_copy(update={"plugins": config.plugins | {name: table}})
        try:
            Setup(whole, source.base_dir, InCode(), secrets)
        except SettingsError as error:
            return secrets.scrub(str(error))
        return None

    found = fault(True)
    # A fault that is there without the plugin too is not its own.
    return found if found and found != fault(False) else None


def _load(source: ConfigFile, name: str) -> Trial:
    path = Path(name) if os.path.isabs(name) else None
    if path is None:
        # One that is built from its settings may need some that are not written yet. `obstacle` tells of that.
        if not callable(import_entry_point("chatspan.plugins", name, f"plugins.{name}")):
            find_plugin(name, PluginSettings(), source.base_dir)
    elif isinstance(plugin := getattr(import_file(path, source.base_dir, path.name), "plugin", None), Plugin):
        name = plugin.id
    else:
        raise SettingsError(f'{path.name} has no plugin. Add: plugin = Plugin("{path.stem}")')
    return Trial(name, obstacle(source, name, path=path))


if __name__ == "__main__":
    result: Trial | str
    try:
        result = _load(ConfigFile.find(sys.argv[1]), sys.argv[2])
    except SettingsError as error:
        result = str(error)
    print(flush=True)
    os.write(1, b"\0" + msgspec.json.encode(result))  # the NUL parts it from whatever the plugin printed
    os._exit(0)  # the plugin may have started a thread
