"""Tools beyond `@plugin.tool`: one with a schema of its own, and sources whose list of tools may change.

Wherever a tool comes from, each call passes the trusted policies, `before_tool_call`, any approval and
`after_tool_call`.
"""

from ._function import FunctionTool, as_result, wrong_parameters
from ._source import AgentInfo, SourceContext, ToolSource
from ._threads import ThreadLimiter
from ._tool import PreparedCall, Tool, ToolError, page_of, refusals_to_model

__all__ = [
    "AgentInfo",
    "FunctionTool",
    "PreparedCall",
    "SourceContext",
    "ThreadLimiter",
    "Tool",
    "ToolError",
    "ToolSource",
    "as_result",
    "page_of",
    "refusals_to_model",
    "wrong_parameters",
]
