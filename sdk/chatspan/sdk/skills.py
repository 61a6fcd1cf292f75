"""Reading skills: folders with a `SKILL.md` whose front matter gives a name and a description."""

import re
from dataclasses import dataclass
from pathlib import Path

from ._errors import SettingsError
from ._text_files import read_text

__all__ = ["MAX_SKILLS", "Skill", "load_skills", "read_skill_folder", "skill_folders"]

MAX_SKILLS = 500
_MAX_FRONT_MATTER_CHARS = 32_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_EXAMPLE = 'It starts with the lines ---, name: my-skill, description: "When to use it", ---.'


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    folder: Path

    def read(self, path: str = "SKILL.md") -> str:
        """One of the skill's files.

        Raises `FileNotFoundError` for one that is missing, hidden or outside the folder, and `SettingsError` for
        one that is not UTF-8 text of up to 1 MiB.
        """
        try:
            folder = self.folder.resolve()
            file = (folder / path).resolve()
            is_hidden = any(step.startswith(".") for step in file.relative_to(folder).parts)
            is_readable = not is_hidden and file.is_file()
        except (OSError, ValueError, RuntimeError):
            is_readable = False
        if not is_readable:
            raise FileNotFoundError(path)
        return read_text(file)


def read_skill_folder(folder: Path, shown_as: str) -> Skill:
    """Raises a `SettingsError` that calls the folder `shown_as`."""
    import yaml

    try:
        match = _FRONT_MATTER.match(read_text(folder / "SKILL.md")[:_MAX_FRONT_MATTER_CHARS])
        # The base loader builds nothing but strings, lists and tables: `name: 2048` stays a name.
        # Text that was copied from a web page has non-breaking spaces, which YAML does not take for spaces.
        fields = yaml.load("\n" + match[1].replace("\xa0", " "), yaml.BaseLoader) if match else None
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
    """The skills in the folders of `root`, by name."""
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
