"""Approvals of tool calls. Their table is also their audit record."""

from .asking import Approvals
from .question import Question, decide

__all__ = ["Approvals", "Question", "decide"]
