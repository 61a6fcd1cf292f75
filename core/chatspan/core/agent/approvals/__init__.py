"""Approvals of tool calls. Their table is also their audit record."""

from .approvers import Approvers
from .asking import Approvals
from .question import Question, decide

__all__ = ["Approvals", "Approvers", "Question", "decide"]
