import pytest

from chatspan.core.agent.models import client
from chatspan.core.app.providers import load_provider
from chatspan.core.config.parsing import parse_provider
from chatspan.testing.model import FakeModel


@pytest.fixture
async def model():
    async with FakeModel() as fake:
        yield fake


@pytest.fixture
async def connect(model, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.001)
    made = []

    def connect(**settings):
        made.append(load_provider("main", parse_provider("main", {"base_url": model.base_url, **settings})))
        return made[-1]

    yield connect
    for provider in made:
        await provider.close()


@pytest.fixture
def provider(connect):
    return connect()
