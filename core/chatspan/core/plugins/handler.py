"""A plugin's function, as the gateway calls it."""

from dataclasses import dataclass

from chatspan.sdk._declarations import AnyHandler


@dataclass(slots=True, eq=False)
class Handler:
    """A plugin's function, with the budget and the failure rule that are in force."""

    plugin_id: str
    name: str
    """The hook that it handles, or else the kind of function, such as "command" or "enrich"."""
    function: AnyHandler
    seconds: float
    priority: int = 0
    refuses_on_failure: bool = False
    """If it fails, the caller gets a `Failure`. Otherwise a failure counts as having returned `None`."""
    background: bool = False
    streaming: bool = False
    """It can judge a partial reply, so it need not keep replies from being streamed."""
    calls: int = 0
    failures: int = 0
