"""An HTTP server on one thread, which limits connections, request size and time.

prometheus-client's own server gives each client a thread, and waits for it for ever.
"""

import asyncio
import contextlib
import re
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

MOST_CLIENTS = 128
_ACCEPTED_AT_ONCE = 32  # small, so that a fast client is served before new ones evict it
_LONGEST_REQUEST = 8192
_REQUEST_LINE = re.compile(rb"([A-Z]+) (?:https?://[^/ ]+)?(/[^ ?]*)\S* HTTP/1\.[01]\r\n")
_ACCEPTS_GZIP = re.compile(rb"^accept-encoding:.*\bgzip\b(?!\s*;\s*q=0(\.0*)?[,\s])", re.I | re.M)


@dataclass(frozen=True)
class Response:
    status: HTTPStatus
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    gzipped: bool = False

    def head(self) -> bytes:
        lines = [
            f"HTTP/1.1 {self.status.value} {self.status.phrase}",
            f"Content-Type: {self.content_type}",
            f"Content-Length: {len(self.body)}",
            *(["Content-Encoding: gzip"] if self.gzipped else []),
            "Allow: GET, HEAD",
            "Connection: close",
        ]
        return "\r\n".join([*lines, "", ""]).encode()


Respond = Callable[[str, bool], Response]
"""Takes the path, and whether the client accepts gzip."""


class Server:
    def __init__(self, listener: socket.socket, respond: Respond, timeout_s: float = 10.0) -> None:
        self._listener = listener
        self._respond = respond
        self._timeout_s = timeout_s
        self._clients: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="gpumond-http", daemon=True)
        self._thread.start()

    def close(self, timeout_s: float) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._listen())

    async def _listen(self) -> None:
        server = await asyncio.start_server(
            self._serve, sock=self._listener, limit=_LONGEST_REQUEST, backlog=_ACCEPTED_AT_ONCE
        )
        self._listener.listen(socket.SOMAXCONN)  # asyncio also applied `backlog` to the kernel
        await self._closing.wait()
        server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for client in self._clients:
                client.transport.abort()
            await asyncio.wait(others, timeout=0.01)

    async def _serve(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        if len(self._clients) >= MOST_CLIENTS:  # slow clients must not shut out the scraper
            self._drop(next(iter(self._clients)))
        self._clients[client] = None
        deadline = self._loop.call_later(self._timeout_s, self._drop, client)
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                client.write(self._answer(await reader.readuntil(b"\r\n\r\n")))
            client.close()
            with contextlib.suppress(OSError):
                await client.wait_closed()
        finally:
            deadline.cancel()
            self._drop(client)

    def _drop(self, client: asyncio.StreamWriter) -> None:
        if client in self._clients:
            del self._clients[client]
            client.transport.abort()

    def _answer(self, request: bytes) -> bytes:
        line = _REQUEST_LINE.match(request)
        if line is None:
            return Response(HTTPStatus.BAD_REQUEST).head()
        if line[1] not in (b"GET", b"HEAD"):
            return Response(HTTPStatus.METHOD_NOT_ALLOWED).head()
        response = self._respond(line[2].decode("latin-1"), bool(_ACCEPTS_GZIP.search(request)))
        return response.head() + (response.body if line[1] == b"GET" else b"")
