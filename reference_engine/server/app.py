"""The routes, and the check of a request's key."""

import json
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from attnlib import InvalidInputError, UnsupportedError
from attnlib.reference_engine.server.async_engine import AsyncEngine
from attnlib.reference_engine.server.handler import GenerationResponse
from attnlib.reference_engine.server.pacing import LARGE
from attnlib.reference_engine.server.preprocess import Preprocessor
from attnlib.reference_engine.server.protocol import (
    ApiError,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    JsonBody,
    TokenizeBody,
)
from attnlib.reference_engine.server.responses import ChatBuilder, CompletionBuilder

B = TypeVar("B", bound=JsonBody)

_VALUES_PER_MESSAGE = 32  # a chat template takes about as long over one as reading so many


def create_app(
    engine: AsyncEngine, preprocessor: Preprocessor, names: list[str], max_model_len: int, api_key: str | None
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"object": "model", "created": int(time.time()), "owned_by": "attnlib", "max_model_len": max_model_len}
    if api_key is not None:
        app.add_middleware(_RequireKey, api_key)

    def served(name: str | None) -> str:
        if name is not None and name not in names:
            message = f"this server has {', '.join(names)}, not the model {name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or names[0]

    async def read(request: Request, kind: type[B]) -> tuple[B, int]:
        data, size = await engine.bodies.read(request)
        body = kind.parse(data) if size <= LARGE else await engine.pacer.run(lambda: kind.parse(data), size)
        size += LARGE * getattr(body, "has_images", False)  # however small its file, an image may be large
        return body, size + _VALUES_PER_MESSAGE * len(getattr(body, "messages", ()))

    async def answer(work: Callable[[], object], size: int) -> Response:
        try:
            return Response(await engine.pacer.run(lambda: json.dumps(work()), size), media_type="application/json")
        except (InvalidInputError, UnsupportedError) as error:
            raise ApiError(400, str(error)) from None

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body, size = await read(request, CompletionBody)
        builder = CompletionBuilder(body, served(body.model), preprocessor)
        return GenerationResponse(engine, builder, lambda: preprocessor.completion(body), size)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body, size = await read(request, ChatBody)
        builder = ChatBuilder(body, served(body.model), preprocessor)
        return GenerationResponse(engine, builder, builder.prepare, size)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, size = await read(request, TokenizeBody)
        served(body.model)
        return await answer(lambda: preprocessor.tokenize(body), size)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body, size = await read(request, DetokenizeBody)
        served(body.model)
        return await answer(lambda: preprocessor.detokenize(body), size)

    @app.get("/v1/models")
    async def models() -> dict[str, object]:
        return {"object": "list", "data": [{"id": name} | card for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, object]:
        return {"id": served(name)} | card

    @app.get("/health")
    async def health() -> Response:
        engine.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        if request.method == "POST" and not request.scope["path"].endswith("tokenize"):
            engine.metrics.requests.labels(error.status).inc()
        return error.response()

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return ApiError(error.status_code, message, headers=error.headers).response()

    @app.exception_handler(Exception)
    async def broken(request: Request, error: Exception) -> Response:
        return await refused(request, ApiError(500, "the server failed on this request; its log has the cause"))

    return app


class _RequireKey:
    """Middleware, so that no route can miss the check."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scope["path"] == "/health" or (scheme.lower() == b"bearer" and secrets.compare_digest(key, self._key)):
            await self._app(scope, receive, send)
            return
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        error = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        await error.response()(scope, receive, send)
