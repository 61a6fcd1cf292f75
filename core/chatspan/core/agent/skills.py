"""Skills: folders with a `SKILL.md`. The agent is told their names and descriptions, and reads one when it needs it."""

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from chatspan.core.config import AgentSettings
from chatspan.core.loading.config_file import read_text
from chatspan.sdk import SettingsError, nearest

from .tools.tool import Tool, ToolError, page_of

MAX_SKILLS = 500
MAX_FRONT_MATTER_CHARS = 32_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_EXAMPLE = 'It starts with the lines ---, name: my-skill, description: "When to use it", ---.'


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    folder: Path


def read_skill_folder(folder: Path, shown_as: str) -> Skill:
    import yaml

    try:
        match = _FRONT_MATTER.match(read_text(folder / "SKILL.md")[:MAX_FRONT_MATTER_CHARS])
        # The base loader builds nothing but strings, lists and tables: `name: 2048` stays a name.
        fields = yaml.load(f"\n{match[1]}", yaml.BaseLoader) if match else None
    except SettingsError as error:
        raise SettingsError(f"{shown_as}/{error}") from None
    except (yaml.YAMLError, RecursionError) as error:
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise SettingsError(
            f'{shown_as}/SKILL.md: its front matter is not valid YAML{line}. Put a value that holds ": " in quotes.'
        ) from None
    if not isinstance(fields, dict):
        raise SettingsError(f"{shown_as}/SKILL.md: it has no front matter. {_EXAMPLE}")
    name, description = fields.get("name"), fields.get("description")
    if not (isinstance(name, str) and len(name) <= 64 and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)):
        raise SettingsError(
            f"{shown_as}/SKILL.md: `name` is 1 to 64 of a-z and 0-9, with single hyphens between. {_EXAMPLE}"
        )
    if not (isinstance(description, str) and 0 < len(description.strip()) <= 1024):
        raise SettingsError(f"{shown_as}/SKILL.md: `description` is 1 to 1,024 characters. {_EXAMPLE}")
    return Skill(name, " ".join(description.split()), folder)


def skill_folders(root: Path) -> list[Path]:
    return sorted(file.parent for file in root.glob("[!.]*/SKILL.md"))


def load_skills(root: Path) -> dict[str, Skill]:
    skills: dict[str, Skill] = {}
    if len(folders := skill_folders(root)) > MAX_SKILLS:
        raise SettingsError(f"skills: {root} holds more than {MAX_SKILLS} skills. Remove some.")
    for folder in folders:
        skill = read_skill_folder(folder, f"{root.name}/{folder.name}")
        if (first := skills.setdefault(skill.name, skill)) is not skill:
            raise SettingsError(
                f'skills: {first.folder.name} and {folder.name} are both named "{skill.name}". Rename one.'
            )
    return skills


def equip(agent_id: str, agent: AgentSettings, skills: Mapping[str, Skill]) -> tuple[AgentSettings, list[Tool]]:
    """The agent's settings with its skills listed in the system prompt, and the tool that reads them."""
    if agent.skills is not None:
        for name in agent.skills:
            if name not in skills:
                raise SettingsError(f'agents.{agent_id}.skills: there is no skill "{name}". {nearest(name, skills)}')
        skills = {name: skills[name] for name in agent.skills}
    if not skills:
        return agent, []
    listed = "".join(
        f'<skill name="{each.name}">{html.escape(each.description, quote=False)}</skill>\n' for each in skills.values()
    )
    prompt = (
        f"{agent.system_prompt}\n\nWhen one of these skills fits the task, read it with the read_skill tool "
        f"and follow it.\n<skills>\n{listed}</skills>"
    )
    tool = _reading_tool(skills, agent.max_tool_result_chars)
    return agent.model_copy(update={"system_prompt": prompt}), [tool]


def _reading_tool(skills: Mapping[str, Skill], max_result_chars: int) -> Tool:
    from .tools.function import FunctionTool, declare

    def read_skill(name: str, path: str = "SKILL.md", offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """Read a skill's instructions, or by `path` another file in its folder. A long file comes in pages."""
        if name not in skills:
            raise ToolError(f'There is no skill "{name[:64]}". {nearest(name[:64], skills)}')
        folder = skills[name].folder.resolve()
        try:
            file = (folder / path).resolve()
            if any(step.startswith(".") for step in file.relative_to(folder).parts) or not file.is_file():
                raise FileNotFoundError
            text = read_text(file)
        except (OSError, ValueError, RuntimeError):
            raise ToolError(f"The skill has no file {path[:200]}.") from None
        except SettingsError:
            raise ToolError(f"{path} is not UTF-8 text of up to 1 MiB.") from None
        return page_of(text, offset, max_result_chars)

    tool = FunctionTool(declare(read_skill), None, "builtin")
    tool.read_only = True
    return tool
