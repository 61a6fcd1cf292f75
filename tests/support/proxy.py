"""Proxies on loopback, and a server that stands in for a broken one."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


@asynccontextmanager
async def proxy_to(url, scheme, seen=None):
    """Leads to the loopback port of `url` whatever it is asked for. `seen` gathers the bytes that pass."""

    async def pump(source, sink):
        with suppress(ConnectionError):
            while data := await source.read(65536):
                if seen is not None:
                    seen.extend(data)
                sink.write(data)
        sink.close()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        if scheme.startswith("socks"):
            for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                await reader.read(512)
                writer.write(answer)
        elif (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def answering(answer, *, after):
    """Sends these bytes once it has read `after`, and hangs up. Gives its host and port."""

    async def serve(reader, writer):
        await reader.readuntil(after)
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
