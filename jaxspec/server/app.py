"""The HTTP side of the server: its routes, its limits, and noticing that a client has gone."""

import asyncio
import contextlib
import functools
import json
import secrets
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from jaxspec.server.bodies import Body, ChatBody, CompletionBody
from jaxspec.server.errors import ApiError, as_api_error
from jaxspec.server.metrics import Metrics
from jaxspec.server.reply import Reply, Served

DRAIN_SECONDS = 300
"""How long the running requests may take after SIGTERM."""


class Limits(NamedTuple):
    sequences: int
    """The most sequences that run or wait. A request has one for each prompt and each of its `n`."""
    body_bytes: int
    api_key: str | None


def _json(value: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(value), status, headers, media_type="application/json")


class _Api:
    """The routes' handlers, which all run on one event loop."""

    def __init__(self, served: Served, limits: Limits) -> None:
        self._served, self._limits, self._metrics = served, limits, Metrics()
        self._in_flight, self._started = 0, int(time.time())
        self._metrics.in_flight.set_function(lambda: self._in_flight)

    async def failed(self, request: Request | None, error: Any) -> Response:
        if isinstance(error, HTTPException):
            routes = "POST /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics"
            error = ApiError(error.status_code, f"{error.detail}. You can {routes}.")
        error = as_api_error(error)
        self._metrics.errors.labels(error.status).inc()
        return _json(error.body, error.status)

    def _check_key(self, request: Request) -> None:
        key, given = (
            self._limits.api_key,
            request.headers.get("authorization", "").encode("latin-1"),
        )
        if key is not None and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            problem = (
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
            )
            raise ApiError(401, problem, code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._served.name):
            problem = f"The model {name!r:.200} is not served here. Ask for {self._served.name!r}."
            raise ApiError(404, problem, "model", "model_not_found")

    async def health(self, request: Request) -> Response:
        self._served.engine.stream([])  # which raises if the engine has failed
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._check_key(request)
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        self._check_model(name := request.path_params.get("name"))
        model = {
            "id": self._served.name,
            "object": "model",
            "created": self._started,
            "owned_by": "jaxspec",
        }
        model["max_model_len"] = self._served.engine.plan.max_context
        return _json({"object": "list", "data": [model]} if name is None else model)

    async def _read(self, request: Request) -> bytearray:
        # A web page can post to a loopback address, but not with this type unless the server allows it.
        if (
            request.headers.get("content-type", "").partition(";")[0].strip().lower()
            != "application/json"
        ):
            raise ApiError(415, "The body must be JSON. Send 'Content-Type: application/json'.")
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > (limit := self._limits.body_bytes):
                raise ApiError(413, f"The body is beyond the limit of {limit:,} bytes. Send less.")
        return content

    async def generate(self, kind: type[Body], request: Request) -> Any:
        self._check_key(request)
        try:
            body = kind.model_validate_json(await self._read(request))
        except ClientDisconnect:
            return Response(status_code=400)
        self._check_model(body.model)
        return functools.partial(self._while_connected, body)

    async def _while_connected(
        self, body: Body, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer a request, as an ASGI application, and cancel it if its client goes away."""
        answer = asyncio.ensure_future(self._answer(body, scope, receive, send))
        gone = asyncio.ensure_future(receive())  # after the body, only a disconnection can arrive
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answer.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await answer

    @contextlib.contextmanager
    def _admitted(self, body: Body) -> Iterator[Reply]:
        count, limit = len(body.prompts) * body.n, self._limits.sequences
        if count > limit:
            raise ApiError(
                400,
                f"The request has {count:,} sequences, and the server holds {limit:,}. Split it.",
            )
        if self._in_flight + count > limit:
            raise ApiError(
                429, "The server's queue is full. Send the request again later.", code="queue_full"
            )
        self._in_flight += count
        try:
            with contextlib.closing(Reply(self._served, body, self._metrics)) as reply:
                yield reply
        finally:
            self._in_flight -= count

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._admitted(body) as reply:
                await reply.start()
                if body.stream:
                    return await self._stream(reply, send)
                response = _json(await reply.whole())
        except (ApiError, ValueError) as error:
            response = await self.failed(None, error)
        await response(scope, receive, send)

    async def _stream(self, reply: Reply, send: Send) -> None:
        """Send server-sent events. The status has been sent by then, so an error is an event too."""

        async def event(data: str, more: bool = True) -> None:
            await send(
                {
                    "type": "http.response.body",
                    "body": f"data: {data}\n\n".encode(),
                    "more_body": more,
                }
            )

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for chunk in reply.chunks():
                await event(json.dumps(chunk))
        except (ApiError, ValueError) as error:
            await event(bytes((await self.failed(None, error)).body).decode())
        await event("[DONE]", more=False)


def make_server(served: Served, limits: Limits) -> uvicorn.Server:
    api = _Api(served, limits)

    def post(path: str, kind: type[Body]) -> Route:
        return Route(path, functools.partial(api.generate, kind), methods=["POST"])

    routes = [
        Route("/health", api.health),
        Route("/metrics", api.metrics),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.models),
        post("/v1/completions", CompletionBody),
        post("/v1/chat/completions", ChatBody),
    ]
    handlers: Any = dict.fromkeys((ApiError, ValueError, HTTPException), api.failed)
    app = Starlette(routes=routes, exception_handlers=handlers)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
    return uvicorn.Server(config)


def serve(served: Served, limits: Limits, listener: socket.socket) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those that have begun."""
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    server = make_server(served, limits)
    # uvicorn raises the signal again once it has drained, which must not kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    print(f"jaxspec: serving {served.name} at {address}", file=sys.stderr, flush=True)
    server.run([listener])
