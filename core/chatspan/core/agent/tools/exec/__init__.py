"""Running shell commands for the agent."""

from .tool import ExecTool

__all__ = ["ExecTool"]
