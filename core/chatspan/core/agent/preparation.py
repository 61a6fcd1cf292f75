"""The hooks that shape a run before it starts: the model, the context and the system prompt."""

from typing import TYPE_CHECKING

from chatspan.sdk import AddContext, AgentRun, EditPrompt, ModelResolve, PromptBuild, TurnPrepare, hooks

if TYPE_CHECKING:
    from .run import Run


async def choose_model(run: "Run", prompt: str) -> None:
    if hooks.before_model_resolve in run.scope.handlers:
        choices = await run.scope.collect(hooks.before_model_resolve, ModelResolve(prompt, run.attachments), run.ctx)
        run.model.choose(
            next((choice.provider for choice in choices if choice.provider), None),
            next((choice.model for choice in choices if choice.model), None),
        )
    run.ctx = run.ctx.replace(context_token_budget=run.model.budget)


async def prepare(run: "Run", prompt: str) -> tuple[str, AgentRun, str]:
    """The run as the prompt hooks left it, between the text that they put before and after its prompt."""
    scope, ctx, messages = run.scope, run.ctx, run.session.history.messages()
    system, tools = run.agent.settings.system_prompt, run.agent.toolbox.specs(ctx)
    if scope.runtime.injections.in_use:
        waiting = await scope.runtime.injections.waiting(run.session.key)
        run.injections = {id: each for id, each in waiting.items() if scope.setup.may_inject(each.plugin_id)}
    if not (run.injections or scope.setup.registry.shapes_prompts):
        return "", AgentRun(prompt, messages, system, tools), ""

    injections = tuple(run.injections.values())
    found: list[AddContext | EditPrompt] = [AddContext(injection.text) for injection in injections]
    found += await scope.collect(hooks.agent_turn_prepare, TurnPrepare(prompt, messages, injections), ctx)
    if ctx.trigger == "heartbeat":
        found += await scope.collect(hooks.heartbeat_prompt_contribution, PromptBuild(prompt, messages), ctx)
    found += await scope.collect(hooks.before_prompt_build, PromptBuild(prompt, messages), ctx)

    additions = [each for each in found if isinstance(each, AddContext)]
    before = "".join(f"{each.prepend}\n\n" for each in additions if each.prepend)
    after = "".join(f"\n\n{each.append}" for each in additions if each.append)
    edits = [each for each in found if isinstance(each, EditPrompt)]
    system = next((edit.system_prompt for edit in edits if edit.system_prompt is not None), system)
    pieces = [*(edit.prepend_system for edit in edits), system, *(edit.append_system for edit in edits)]
    return (before, AgentRun(before + prompt + after, messages, "\n\n".join(filter(None, pieces)), tools), after)
