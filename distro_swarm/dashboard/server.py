"""The dashboard's HTTP server. It is read-only, and serves nothing but stats records and its own files."""

import asyncio
import gzip
import hashlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

import msgspec
from aiohttp import web

from ..protocol.address import Endpoint
from ..protocol.errors import FormatError, UserError
from ..protocol.identity import key_of
from ..transport.listen import claim_port
from .metrics import METRICS_TYPE, render_metrics
from .stats import PeerDetail, Stats

STATIC = Path(__file__).with_name("static")
REST_PER_WORK = 20  # however many people watch, each kind of answer gets a twentieth of the node's loop
JSON_TYPE = "application/json; charset=utf-8"
_FILE_TYPES = {  # not `mimetypes`, which the system can get wrong, and a wrong type stops a module
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Server": "distro-swarm",
}

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # a stranger's malformed request must not reach the terminal


class Source(Protocol):
    def stats(self) -> Stats:
        """The same object for as long as it is fresh, so that it is encoded once for all viewers."""

    def detail(self, key: bytes) -> PeerDetail | None: ...


class Body:
    def __init__(self, plain: bytes) -> None:
        self.plain, self.zipped = plain, gzip.compress(plain, 4)
        self.tag = f'W/"{hashlib.sha256(plain).hexdigest()[:20]}"'

    def answer(self, request: web.Request, type_: str) -> web.Response:
        headers = {"Content-Type": type_, "ETag": self.tag, "Vary": "Accept-Encoding"}
        if request.headers.get("If-None-Match") == self.tag:
            return web.Response(status=304, headers=headers)
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return web.Response(body=self.zipped, headers=headers | {"Content-Encoding": "gzip"})
        return web.Response(body=self.plain, headers=headers)


class _Rendering:
    """One format of the latest stats, made off the node's loop."""

    def __init__(self, source: Source, render: Callable[[Stats], bytes], type_: str) -> None:
        self._source, self._render, self._type = source, render, type_
        self._latest: tuple[Stats, asyncio.Future[Body]] | None = None

    async def handle(self, request: web.Request) -> web.Response:
        stats = self._source.stats()
        if self._latest is None or self._latest[0] is not stats:
            self._latest = stats, asyncio.create_task(asyncio.to_thread(lambda: Body(self._render(stats))))
        return (await asyncio.shield(self._latest[1])).answer(request, self._type)


def _is_local_name(host: str) -> bool:
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    ip = Endpoint(name, 0).ip
    return ip.is_loopback if ip else name.removesuffix(".").rpartition(".")[2] == "localhost"


def _bind(endpoints: Sequence[Endpoint], preferred: int) -> socket.socket:
    failure = UserError("The dashboard's port was taken a moment ago.", "Run the same command again.")
    for wanted in endpoints:
        try:
            free = claim_port(wanted, "--dashboard", preferred)
            family = socket.AF_INET6 if ":" in free.host else socket.AF_INET
            return socket.create_server(
                (free.host, free.port), family=family, dualstack_ipv6=free.host == "::"
            )
        except UserError as error:
            failure = error
        except OSError:
            pass
    raise failure


class Server:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._runner: web.AppRunner | None = None
        self._is_private = True
        self._paths = {path.relative_to(STATIC).as_posix(): path for path in STATIC.rglob("*.*")}
        self._files: dict[str, Body] = {}
        self._detailing = asyncio.Lock()
        self._next_detail_at = 0.0

    async def start(self, endpoints: Sequence[Endpoint], preferred_port: int = 0) -> Endpoint:
        listener = _bind(endpoints, preferred_port)
        bound = Endpoint(*listener.getsockname()[:2])
        self._is_private = bound.is_loopback
        app = web.Application(middlewares=[self._check_host], client_max_size=1)
        app.on_response_prepare.append(self._add_headers)
        app.router.add_get("/", self._file)
        app.router.add_get("/static/{name:.+}", self._file)
        app.router.add_get("/api/stats", _Rendering(self._source, msgspec.json.encode, JSON_TYPE).handle)
        app.router.add_get("/api/peers/{id}", self._peer)
        app.router.add_get("/metrics", _Rendering(self._source, render_metrics, METRICS_TYPE).handle)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=_log,
            shutdown_timeout=1,
            keepalive_timeout=75,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()
        return bound

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    @web.middleware
    async def _check_host(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Else any web site could read a private dashboard, by pointing its own name at loopback."""
        if self._is_private and not _is_local_name(request.headers.get("Host", "localhost")):
            raise web.HTTPForbidden(
                text="This dashboard listens on loopback, so it answers only to the name localhost.\n"
                "Make your proxy send 'Host: localhost', or start the node with --dashboard 0.0.0.0:PORT.\n"
            )
        return await handler(request)

    async def _add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        path = self._paths.get(name)
        if path is None or path.suffix not in _FILE_TYPES:
            raise web.HTTPNotFound
        if name not in self._files:
            self._files[name] = await asyncio.to_thread(lambda: Body(path.read_bytes()))
        return self._files[name].answer(request, _FILE_TYPES[path.suffix])

    async def _peer(self, request: web.Request) -> web.Response:
        try:
            key = key_of(request.match_info["id"])
        except FormatError:
            return web.json_response({"error": "That is not a peer id."}, status=400)
        async with self._detailing:
            await asyncio.sleep(self._next_detail_at - time.monotonic())
            began = time.thread_time()
            detail = self._source.detail(key)
            self._next_detail_at = time.monotonic() + REST_PER_WORK * (time.thread_time() - began)
        if detail is None:
            return web.json_response({"error": "This node has not heard of that peer."}, status=404)
        return Body(msgspec.json.encode(detail)).answer(request, JSON_TYPE)
