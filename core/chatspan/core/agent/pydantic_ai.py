"""Runs a pydantic-ai agent as a chatspan agent. It needs the `pydantic-ai` extra, and nothing of the kernel."""

from chatspan.sdk._pydantic_ai import from_pydantic_ai

__all__ = ["from_pydantic_ai"]
