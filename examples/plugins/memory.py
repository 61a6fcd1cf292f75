"""A memory: the agent keeps notes on a conversation, which outlast restarts and compaction."""

import asyncio
from typing import Annotated

from pydantic import BaseModel, Field

from chatspan.sdk import AddContext, Context, Plugin, PromptBuild, hooks

MAX_NOTES = 50


class Notes(BaseModel):
    facts: list[str] = []


plugin = Plugin("memory")
plugin.session_extension(Notes)
writing = asyncio.Lock()  # the calls of one round run side by side


async def facts(ctx: Context) -> list[str]:
    return (await ctx.get_session_extension(Notes) or Notes()).facts


@plugin.tool
async def remember(fact: Annotated[str, Field(max_length=500)], ctx: Context) -> str:
    """Keep one short fact for later turns of this conversation."""
    async with writing:
        kept = list(dict.fromkeys([*await facts(ctx), " ".join(fact.split())]))
        await ctx.set_session_extension(Notes(facts=kept[-MAX_NOTES:]))
    return "Noted."


@plugin.on(hooks.before_prompt_build)
async def recall(event: PromptBuild, ctx: Context) -> AddContext | None:
    """Users wrote these facts, so they go beside the prompt and not into the system prompt."""
    known = await facts(ctx)
    return AddContext(prepend="\n- ".join(["Your notes on this conversation:", *known])) if known else None


@plugin.command
async def forget(arguments: str, ctx: Context) -> str:
    """Drop the notes on this conversation."""
    await ctx.clear_session_extension(Notes)
    return "Forgotten."
