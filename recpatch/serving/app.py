"""The routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from recpatch import __version__
from recpatch.errors import UserError
from recpatch.serving.batching import Batcher
from recpatch.serving.metrics import Metrics
from recpatch.serving.openapi import docs_page, predict_operation
from recpatch.serving.reloading import Reloader
from recpatch.serving.request import MAX_BODY_BYTES, PredictRequest, parse_request


def create_app(reloader: Reloader, metrics: Metrics) -> FastAPI:
    batcher = Batcher(reloader)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(batcher.run()), asyncio.create_task(reloader.watch())]
        yield
        for task in tasks:
            task.cancel()

    # FastAPI would keep its first description, but the columns may change with a new export.
    app = FastAPI(lifespan=lifespan, openapi_url=None)

    async def predict(request: Request) -> Response:
        status = 500
        try:
            with metrics.in_progress.track_inprogress(), metrics.seconds.time():
                response = await _answer(request, batcher)
            status = response.status_code
            return response
        finally:
            metrics.requests.labels(status).inc()

    # A plain route, since it has no parameters for FastAPI to spend time on.
    app.add_route("/predict", predict, methods=["POST"])

    @app.head("/health", include_in_schema=False)  # Some load balancers probe with it.
    @app.get("/health", summary="Say which model is served")
    async def health() -> dict[str, Any]:
        manifest = reloader.model.manifest
        model = {"step": manifest.step, "checksum": manifest.checksum}
        return {"status": "ok", **model, "reload_error": reloader.error}

    @app.get("/metrics", summary="Metrics for Prometheus", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        document = get_openapi(title="recpatch", version=__version__, routes=app.routes)
        operation = predict_operation(reloader.model)
        document["paths"] = {"/predict": {"post": operation}, **document["paths"]}
        return JSONResponse(document)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(docs_page())

    return app


async def _answer(request: Request, batcher: Batcher) -> Response:
    try:
        body = await _read_body(request)
        if body is None:
            return _refusal(413, f"body: it may have at most {MAX_BODY_BYTES:,} bytes")
        for name in request.query_params:
            if name in PredictRequest.model_fields:
                return _refusal(422, f"{name}: it goes in the body, not in the URL")
        answer = await batcher.answer(parse_request(body))
    except ClientDisconnect:
        return _refusal(400, "body: it was cut short")
    except UserError as error:
        return _refusal(422, str(error))
    return Response(answer, media_type="application/json")


async def _read_body(request: Request) -> bytes | None:
    """Return None if it is too large.

    Even then it is read to its end, or a client that is still sending might get a reset connection
    instead of the refusal.
    """
    body = bytearray()
    async for chunk in request.stream():
        if len(body) <= MAX_BODY_BYTES:
            body += chunk
    return bytes(body) if len(body) <= MAX_BODY_BYTES else None


def _refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
