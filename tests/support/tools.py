"""Building a tool source without a gateway."""

from chatspan.sdk.tools import AgentInfo, SourceContext


def source_context(name, folder, settings=None, **agent):
    return SourceContext(
        name=name,
        key=name,
        settings=settings,
        agents={"default": AgentInfo(**agent)},
        base_dir=folder,
        workspace_dir=folder / "workspace",
        skills_dir=folder / "skills",
        private_paths=(folder,),
        scrub=str,
    )
