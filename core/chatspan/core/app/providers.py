"""Building the provider that a `[providers.*]` table asks for."""

from chatspan.core.agent.models.client import ModelClient
from chatspan.core.config.extensions import find_provider
from chatspan.core.config.importing import building
from chatspan.sdk import SettingsError
from chatspan.sdk.models import ProviderSettings


def load_provider(name: str, settings: ProviderSettings) -> ModelClient:
    provider_class = find_provider(settings.api, f"providers.{name}.api")
    if missing := sorted(provider_class.__abstractmethods__):
        raise SettingsError(f"providers.{name}: the class {provider_class.__name__} lacks the method `{missing[0]}`.")
    with building(f"providers.{name}"):
        try:
            return ModelClient(name, provider_class(settings))
        except SettingsError as error:  # a provider is not told the name of its table
            raise SettingsError(f"providers.{name}: {error}") from None
