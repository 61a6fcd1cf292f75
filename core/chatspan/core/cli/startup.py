"""Shortens the start of `chatspan run`. A program that embeds the gateway keeps its imports as they are."""

import gc
import importlib
import sys
import threading


def prepare_imports() -> None:
    """Call it before the gateway is imported."""
    gc.set_threshold(200_000)  # Importing leaves little garbage, and looking for it takes 20 ms.
    # httpx imports its own command line, with rich and pygments, wherever those are installed. It does without
    # when that import fails. They cost 17 ms and 4 MB.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # Importing aiohttp has OpenSSL read every CA certificate, which takes 35 ms but leaves the interpreter free.
    threading.Thread(target=importlib.import_module, args=["aiohttp"], name="chatspan-import").start()
