"""Skills: the agent is told their names and descriptions, and reads one when it needs it."""

import html
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from chatspan.sdk import SettingsError, nearest
from chatspan.sdk.skills import Skill, load_skills
from chatspan.sdk.tools import AgentInfo, FunctionTool, SourceContext, Tool, ToolError, ToolSource, page_of


class Skills(ToolSource):
    """Lists each agent's skills in its system prompt, and gives it the tool `read_skill`."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        installed = load_skills(context.skills_dir)
        self._tools: dict[str, list[Tool]] = {}
        self._prompts: dict[str, str] = {}
        for agent in context.agents.values():
            if skills := _skills_of(agent, installed):
                self._tools[agent.id] = [_reading_tool(skills, agent.max_tool_result_chars)]
                self._prompts[agent.id] = _listing(skills)

    def tools(self, agent_id: str) -> list[Tool]:
        return self._tools.get(agent_id, [])

    def system_prompt(self, agent_id: str) -> str:
        return self._prompts.get(agent_id, "")


def _skills_of(agent: AgentInfo, installed: Mapping[str, Skill]) -> Mapping[str, Skill]:
    if agent.skills is None:
        return installed
    for name in agent.skills:
        if name not in installed:
            raise SettingsError(f'agents.{agent.id}.skills: there is no skill "{name}". {nearest(name, installed)}')
    return {name: installed[name] for name in agent.skills}


def _listing(skills: Mapping[str, Skill]) -> str:
    lines = ["When one of these skills fits the task, read it with the read_skill tool and follow it.", "<skills>"]
    for skill in skills.values():
        lines.append(f'<skill name="{skill.name}">{html.escape(skill.description, quote=False)}</skill>')
    return "\n".join([*lines, "</skills>"])


def _reading_tool(skills: Mapping[str, Skill], max_result_chars: int) -> Tool:
    def read_skill(name: str, path: str = "SKILL.md", offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """Read a skill's instructions, or by `path` another file in its folder. A long file comes in pages."""
        if name not in skills:
            raise ToolError(f'There is no skill "{name[:64]}". {nearest(name[:64], skills)}')
        try:
            text = skills[name].read(path)
        except FileNotFoundError:
            raise ToolError(f"The skill has no file {path[:200]}.") from None
        except SettingsError:
            raise ToolError(f"{path} is not UTF-8 text of up to 1 MiB.") from None
        return page_of(text, offset, max_result_chars)

    tool = FunctionTool(read_skill, kind="builtin")
    tool.read_only = True
    return tool
