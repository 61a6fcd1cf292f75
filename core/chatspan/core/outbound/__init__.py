"""The one way out: hooks, parts, the outbox, pacing and previews."""
