"""One MCP server's connection, kept up for as long as the gateway runs."""

import asyncio
import logging
import ssl
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
import anyio
import httpx2
from httpx_aiohttp.httpx2 import AiohttpTransport
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from chatspan.sdk import net
from chatspan.sdk.tools import SourceContext, ToolError

from .settings import McpSettings
from .tool import McpTool, offer

log = logging.getLogger(__name__)

CONNECT_SECONDS = 120  # a launcher may first download the server
LIST_SECONDS = 30
REFRESH_SECONDS = 30
STEADY_SECONDS = 60  # a connection that lasted this long begins its count of failures anew
MAX_PAGES = 100


class McpServer:
    def __init__(self, name: str, settings: McpSettings, context: SourceContext) -> None:
        self.name = name
        self.settings = settings
        self.tools: list[McpTool] = []
        self.problem: str | None = "not connected yet"
        self.tried = asyncio.Event()
        self._context = context
        self._client: Client | None = None
        self._running_calls = 0
        self._refresh = asyncio.Event()
        self._stopping = False
        self._disconnecting = False

    async def keep_connected(self) -> None:
        failures = 0
        while not self._stopping:
            began = time.monotonic()
            try:
                await self._serve()
            except Exception as error:
                self._report(error)
            self._disconnecting = False
            self.tried.set()
            failures = 1 if time.monotonic() - began > STEADY_SECONDS else failures + 1
            if not self._stopping:
                await asyncio.sleep(net.back_off(failures))

    def stop(self, task: asyncio.Task[None]) -> None:
        """End the task that runs `keep_connected`."""
        self._stopping = True
        if not self._disconnecting:  # cancelling the client's own shutdown would leave the server running
            task.cancel()

    async def call(self, name: str, params: dict[str, Any]) -> types.CallToolResult:
        """A call is never repeated: it may have had its effect."""
        if self._client is None:
            raise ToolError(f'The MCP server "{self.name}" is not connected.')
        self._running_calls += 1
        try:
            return await self._client.call_tool(name, params)
        except MCPError as error:
            self._refresh.set()
            raise ToolError(f'The MCP server "{self.name}" failed: {self._describe(error)}') from None
        finally:
            self._running_calls -= 1

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    client = Client(self._transport(), message_handler=self._on_message, cache=None)
                    self._client = await stack.enter_async_context(client)
                await self._follow_tools(client)
            finally:
                self._disconnecting = True
                self._client = None
                self.tools = []
                self.problem = self.problem or "disconnected"

    async def _follow_tools(self, client: Client) -> None:
        """Listing the tools again is also the check that the server lives."""
        known = None
        while True:
            self._refresh.clear()
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    listed = await _list_tools(client)
            except TimeoutError:
                if not self._running_calls:  # else it may only be busy
                    raise
                continue
            if listed != known:
                known = listed
                self.tools = offer(self.name, self.settings, self.call, listed)
                log.info("MCP server %s offers %d tools", self.name, len(self.tools))
            self.problem = None
            self.tried.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await self._refresh.wait()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._refresh.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        settings = self.settings
        if settings.url:
            headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
            timeout = httpx2.Timeout(LIST_SECONDS, read=None)  # each call has its own deadline
            async with (
                net.session() as session,  # it brings the proxy rules and the trust store
                httpx2.AsyncClient(headers=headers, timeout=timeout, trust_env=False, transport=_over(session)) as http,
                streamable_http_client(settings.url, http_client=http) as streams,
            ):
                yield streams
            return
        program, *arguments = settings.command
        env = {name: value.get_secret_value() for name, value in settings.env.items()}
        launch = StdioServerParameters(command=program, args=arguments, env=env, cwd=self._context.base_dir)
        async with (
            stdio_client(launch, sys.__stderr__ or sys.stderr) as (incoming, outgoing),
            anyio.create_task_group() as group,
        ):
            sink, relayed = anyio.create_memory_object_stream[Any]()
            group.start_soon(self._relay, incoming, sink)
            with relayed:
                yield relayed, outgoing
            group.cancel_scope.cancel()

    async def _relay(self, incoming: Any, sink: Any) -> None:
        """The client does not tell when a server's output ends, so its messages pass through here."""
        with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in incoming:
                await sink.send(message)
        self._refresh.set()

    def _report(self, error: BaseException) -> None:
        problem = f"{self._describe(error)}; check its `{'url' if self.settings.url else 'command'}`"
        if problem != self.problem and not self._stopping:
            log.warning("mcp.%s: %s. Its tools are away until it connects.", self.name, problem)
        self.problem = problem

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = self._context.scrub(str(error) or type(error).__name__)[:500]
        return text.replace("\0", "").encode(errors="replace").decode()  # a store refuses these characters


def _over(session: aiohttp.ClientSession) -> AiohttpTransport:
    # The session's own TLS settings apply. The empty context only keeps the transport from loading certificates.
    return AiohttpTransport(client=session, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has more than {MAX_PAGES} pages")
