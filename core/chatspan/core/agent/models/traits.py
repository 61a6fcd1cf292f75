"""What has been learnt about each model from its answers."""

from collections import Counter
from typing import get_args

from chatspan.core.store import Store
from chatspan.sdk._thinking import Opening

ANSWERS_TO_UNLEARN = 20
"""A model that began with a thought is taken for a plain one again after this many plain answers in a row."""

_ALL = "SELECT provider, model, trait FROM model_traits"
_ADD = "INSERT INTO model_traits (provider, model, trait) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_REMOVE = "DELETE FROM model_traits WHERE provider = ? AND model = ? AND trait = ?"
_TOPIC = "model_traits"


class ModelTraits:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.windows: dict[tuple[str, str], int] = {}
        """The context windows that servers have told of, by provider and model. A server's may change, so they are
        not stored."""
        self._openings: dict[tuple[str, str], Opening] | None = None
        self._plain_answers: Counter[tuple[str, str]] = Counter()
        self._changed = store.watch(_TOPIC)

    async def opening(self, provider: str, model: str) -> Opening | None:
        """How the model's text begins, or `None` if no whole answer has shown that yet.

        It is stored, for later starts and for other nodes.
        """
        if self._openings is None or self._changed.is_set():
            self._changed.clear()
            rows = await self._store.query(_ALL)
            # "thought" sorts last, so it wins where both are stored.
            self._openings = {(row[0], row[1]): row[2] for row in sorted(rows) if row[2] in get_args(Opening)}
        return self._openings.get((provider, model))

    async def learn(self, provider: str, model: str, seen: Opening) -> None:
        """Some models think before only some of their answers, so one plain answer does not outweigh a thought."""
        known = await self.opening(provider, model)
        if known == "thought" and seen == "answer":
            self._plain_answers[provider, model] += 1
            if self._plain_answers[provider, model] < ANSWERS_TO_UNLEARN:
                return
        self._plain_answers.pop((provider, model), None)
        if seen == known:
            return
        commit = self._store.commit().add(_ADD, provider, model, seen)
        if known == "thought":
            commit.add(_REMOVE, provider, model, known)
        self._store.announce(commit, _TOPIC)
        await commit.apply()
        self._changed.set()
