"""What connections and downloads raise. No message holds a URL's path, query or password."""

from .._errors import AttachmentUnavailable, NotSent


class Unreachable(NotSent):
    """No connection to the server was made, so the request never left. After any other error it may have arrived.

    It is also the client library's own error: `httpx.ConnectError`, or `aiohttp.ClientConnectionError`.
    """

    def __init__(self, host: str, reason: str) -> None:
        super().__init__(f"cannot connect to {host}: {reason}")
        self.host = host
        self.reason = reason


class TooLarge(AttachmentUnavailable):
    """A body is over its limit. The rest of it was not read."""

    def __init__(self, max_bytes: int) -> None:
        limit = f"{max_bytes / 1_000_000:g} MB" if max_bytes >= 100_000 else f"{max_bytes:,} bytes"
        super().__init__(f"it is larger than the limit of {limit}")


class DownloadFailed(AttachmentUnavailable):
    """`status` is the server's answer, or `None` if the network failed."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(f"the download failed ({reason})")
        self.status = status
