import io
import os
import sys

from chatspan.bridges.terminal import Terminal
from chatspan.testing.conformance import Driver, NotApplicable


class TerminalDriver(Driver):
    redelivers = False

    def __init__(self, monkeypatch):
        self.patch = monkeypatch

    async def start(self):
        self.screen = io.StringIO()
        self.patch.setattr(sys, "stdout", self.screen)

    def pipe(self):
        return (self.cleanup.enter_context(open(fd, mode)) for fd, mode in zip(os.pipe(), "rw", strict=True))

    def channel(self):
        stdin, self.keyboard = self.pipe()  # each run of a program has its own
        self.patch.setattr(sys, "stdin", stdin)
        return Terminal()

    async def say(self, text):
        print(text, file=self.keyboard, flush=True)

    async def shown(self):
        return self.screen.getvalue().splitlines()

    async def refuse(self, how):
        if how != "forbidden":
            raise NotApplicable("a terminal has no rate limit, and gives no answer to lose")
        reader, writer = os.pipe()
        os.close(reader)
        closed = io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True)
        self.patch.setattr(sys, "stdout", self.cleanup.enter_context(closed))
