"""Logs for a gateway that is the whole program. One embedded in another leaves logging to that."""

import logging


def show_logs(*, verbose: bool = False) -> None:
    """Does nothing if logging has been set up already."""
    if logging.getLogger().handlers:
        return
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("chatspan").setLevel(logging.DEBUG if verbose else logging.INFO)
