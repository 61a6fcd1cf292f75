"""Finding what a package needs, one gated wheel at a time. The installer's resolver would run code unasked."""

import tomllib
from collections.abc import Awaitable, Callable, Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from chatspan.sdk import SettingsError
from chatspan.sdk._text_files import read_text

from .installer import Package

MAX_DOWNLOADS = 300


def name_of(package: Distribution | Requirement) -> str:
    return canonicalize_name(package.name or "")


def installed() -> dict[str, Distribution]:
    return {name_of(each): each for each in reversed(list(distributions()))}  # the first on the path wins


def needs(lines: Iterable[str] | None, extras: Iterable[str] = ()) -> list[Requirement]:
    """The requirements that apply here."""
    try:
        parsed = [Requirement(line) for line in lines or ()]
    except (InvalidRequirement, TypeError) as error:
        raise SettingsError(f"A requirement is malformed: {error}") from None
    return [
        each
        for each in parsed
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def read_project(project: Path) -> tuple[str, list[Requirement]]:
    """The name of a source folder, and what its build needs."""
    file = project / "pyproject.toml"
    try:
        tables: Any = tomllib.loads(read_text(file)) if file.exists() else {}
        name = str(tables.get("project", {}).get("name", project.name))
        return name, needs(tables.get("build-system", {}).get("requires", ["setuptools>=70.1"]))
    except (tomllib.TOMLDecodeError, AttributeError, RecursionError) as error:
        raise SettingsError(f"{project.name}/pyproject.toml is malformed: {error}") from None


async def gather(
    wanted: list[Requirement], fetch: Callable[[str], Awaitable[Package]], plugin: Package | None = None
) -> list[Package]:
    """The wheels that this environment lacks. For a `plugin`, they also suit all that is installed.

    Each round finds one requirement that is not met, and fetches a wheel within all the versions asked of that name.
    """
    present = installed()
    chosen = {name_of(plugin.distribution): plugin} if plugin else {}
    staying = [each for name, each in present.items() if plugin and name not in chosen]
    for _ in range(MAX_DOWNLOADS):
        known = present | {name: package.distribution for name, package in chosen.items()}
        reached = _closure(wanted, known)
        lacking = next((each for each in reached if not _is_met(each, known)), None)
        if lacking is None:
            return [package for name, package in chosen.items() if name in map(name_of, reached)]
        name = name_of(lacking)
        if lacking.url:
            raise SettingsError(f"{name} is required by a URL, which cannot be staged. Install it yourself first.")
        if name == "chatspan" or (plugin and chosen.get(name) is plugin):
            raise SettingsError(f"It needs {lacking}, but this is {known[name].version}. Upgrade that first.")
        others = (each for other in staying if name_of(other) not in chosen for each in _needs_of(other))
        versions = SpecifierSet()
        for each in (*reached, *others):
            if name_of(each) == name:
                versions &= each.specifier
        chosen[name] = await fetch(f"{name}{versions}")
    raise SettingsError(f"It needs more than {MAX_DOWNLOADS} packages. Install its dependencies yourself first.")


def _is_met(requirement: Requirement, known: dict[str, Distribution]) -> bool:
    found = known.get(name_of(requirement))
    return found is not None and requirement.specifier.contains(found.version, prereleases=True)


def _needs_of(installed: Distribution, extras: Iterable[str] = ()) -> list[Requirement]:
    try:
        return needs(installed.requires, extras)
    except SettingsError as error:
        raise SettingsError(f"{installed.name}: {error}") from None


def _closure(wanted: list[Requirement], known: dict[str, Distribution]) -> list[Requirement]:
    """What is wanted, and all that the packages which meet it need in their turn."""
    reached = list(wanted)
    seen = set()
    for requirement in reached:  # which grows meanwhile
        key = (name_of(requirement), frozenset(requirement.extras))
        if key not in seen and _is_met(requirement, known):
            seen.add(key)
            reached += _needs_of(known[key[0]], requirement.extras)
    return reached
