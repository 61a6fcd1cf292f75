"""Proxies on loopback, and a server that stands in for a broken one."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


async def _pump(source, sink, seen):
    with suppress(OSError):
        while data := await source.read(65536):
            if seen is not None:
                seen.extend(data)
            sink.write(data)
    sink.close()


@asynccontextmanager
async def proxy_to(url, scheme, seen=None, *, greetings=None, tls=None):
    """Leads to the loopback port of `url` whatever it is asked for.

    `seen` gathers the bytes that pass, and `greetings` what each connection said to the proxy itself.
    An `https` proxy needs `tls`, a server's context.
    """

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        if scheme.startswith("socks4"):
            head = await reader.read(512)
            writer.write(b"\0\x5a" + bytes(6))
        elif scheme.startswith("socks5"):
            head = await reader.read(512)
            if 2 in head[2:]:  # it offers a password
                writer.write(b"\5\2")
                head += await reader.read(512)
                writer.write(b"\1\0")
            else:
                writer.write(b"\5\0")
            head += await reader.read(512)
            writer.write(b"\5\0\0\1" + bytes(6))
        elif (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
            if seen is not None:
                seen.extend(head)
        if greetings is not None:
            greetings.append(head)
        await asyncio.gather(_pump(reader, far_writer, seen), _pump(far_reader, writer, seen))

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def tls_before(url, tls, seen=None):
    """Ends TLS in front of the loopback port of `url`, and gives its own URL. `seen` gathers the plain bytes."""

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(_pump(reader, far_writer, seen), _pump(far_reader, writer, seen))

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def answering(answer, *, after):
    """Sends these bytes once it has read `after`, and hangs up. Gives its host and port."""

    async def serve(reader, writer):
        await reader.readuntil(after)
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
