"""Installing and removing a skill."""

from collections.abc import Callable
from pathlib import Path

from chatspan.core.config.file import ConfigFile
from chatspan.sdk import Install, SettingsError, nearest
from chatspan.sdk.skills import MAX_SKILLS, read_skill_folder, skill_folders

from .gates import Mode, open_gates
from .loading import LoadPlugins
from .staging import delete, local_path, placed


async def install(source: ConfigFile, origin: str, tell: Callable[[str], None], load: LoadPlugins) -> tuple[str, Mode]:
    """One of the same name is replaced."""
    given = local_path(origin.strip()).resolve()
    if source.base_dir.resolve().is_relative_to(given):
        raise SettingsError(
            f"{given} holds the bot's own files, which the agent could then read. Give the skill its own folder."
        )
    async with open_gates(source, origin, tell, load) as gates:
        staged = await gates.stage.fetch(origin.strip())
        if staged.is_file():
            staged = staged.rename(gates.stage.new_folder() / "SKILL.md").parent
        if not (staged / "SKILL.md").is_file():
            raise SettingsError(f"{staged.name} is no skill: it has no SKILL.md. Name the folder that holds one.")
        skill = read_skill_folder(staged, staged.name)
        folders = _folders(source)
        target = folders.get(skill.name, source.base_dir / gates.config.skills.expanduser() / skill.name)
        if given.is_relative_to(target.resolve()):  # the staged copy lacks files that the folder has
            raise SettingsError(f"{skill.name} is in its place already. A reload takes up your edits.")
        mode: Mode = "update" if skill.name in folders else "install"
        if mode == "install" and len(folders) >= MAX_SKILLS:
            raise SettingsError(f"{MAX_SKILLS} skills are installed, which is the limit. Remove one first.")
        if mode == "install" and target.exists():
            raise SettingsError(f"{target} is in the way. Rename it.")
        await gates.judge(Install("skill", skill.name, str(staged), mode))
        with placed(staged, target):
            return skill.name, mode


def remove(source: ConfigFile, name: str) -> None:
    folders = _folders(source)
    if name not in folders:
        raise SettingsError(f'There is no skill "{name}". {nearest(name, folders)}')
    for agent_id, agent in source.read().agents.items():
        if name in (agent.skills or ()):
            raise SettingsError(f'agents.{agent_id}.skills names "{name}". Take it out there first.')
    delete(folders[name])


def _folders(source: ConfigFile) -> dict[str, Path]:
    """By the skill's name. A broken one goes by its folder's, so that it can be replaced or removed."""
    folders = {}
    for folder in skill_folders(source.base_dir / source.read().skills.expanduser()):
        try:
            folders[read_skill_folder(folder, folder.name).name] = folder
        except SettingsError:
            folders[folder.name] = folder
    return folders
