"""The right of this process to act for its accounts."""


class Lease:
    """The lease of a gateway that is alone on its store. Nobody can take its work over, so it never runs out.

    Where several nodes share a store, a subclass holds sends back whenever the lease may have run out.
    """

    nodes = 1
    """How many gateways share the accounts, and so their rate limits."""

    async def confirm(self) -> None:
        """Wait until it is certain that no other node has taken over. Call it just before each call to a platform."""
