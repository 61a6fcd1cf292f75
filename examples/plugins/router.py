"""A model router: long prompts, code and files go to a stronger model than the agent's own.

It reads prompts, so its table needs `hooks = { allow_conversation_access = true }`.
"""

from chatspan.sdk import Context, ModelResolve, Plugin, Settings, UseModel, hooks


class RouterSettings(Settings):
    model: str
    provider: str | None = None
    longer_than: int = 600


plugin = Plugin("router", config=RouterSettings)


@plugin.on(hooks.before_model_resolve)
async def choose(event: ModelResolve, ctx: Context) -> UseModel | None:
    settings = plugin.settings(ctx)
    if event.attachments or "```" in event.prompt or len(event.prompt) > settings.longer_than:
        return UseModel(settings.provider, settings.model)
    return None
