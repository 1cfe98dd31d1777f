"""The HTTP routes. They run without Ray Serve too."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, Response, StreamingResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from seesay_serving import openai
from seesay_serving.errors import EXPECTED, ErrorBody, OpenAiErrorBody, error_response
from seesay_serving.middleware import Admission
from seesay_serving.schemas import AnswerReply, AnswerRequest, RankReply, RankRequest
from seesay_serving.service import Service

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:"}
ERRORS = {
    400: "The model cannot take what the request carries.",
    401: "The API key is missing or wrong.",
    403: "The server has no API key, and was called by a name other than localhost.",
    408: "The body came too slowly.",
    413: "The body or a picture is too large.",
    422: "A field is missing, unknown or past its limit.",
    503: "The queue is full. See Retry-After.",
}
STREAMS: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


class PageFiles(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(PAGE_POLICY)
        return response


def build_api(service: Service, api_key: str | None, name: str = "seesay") -> FastAPI:
    @asynccontextmanager
    async def reporting(api: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(service.keep_reporting())
        yield
        task.cancel()

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    api = FastAPIOffline(
        title="seesay",
        version=version("seesay"),
        redoc_url=None,
        lifespan=reporting,
        exception_handlers=dict.fromkeys(EXPECTED, refuse),
        # Its records would quote requests, to whatever collector the process has.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )

    @api.get("/healthz")
    @api.get("/readyz")
    async def probe() -> dict[str, str]:
        """Passes while the model makes progress. No route exists before it has warmed up."""
        if not service.engine.healthy():
            raise HTTPException(503, "the model has stopped making progress")
        return {"status": "ok"}

    @api.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers=PAGE_POLICY)

    # The middleware checks the key. This only lets /docs ask for it.
    key = [Depends(HTTPBearer(auto_error=False))] if api_key else []
    api.include_router(_own_routes(service), prefix="/v1", dependencies=key)
    api.include_router(_openai_routes(service, name), prefix="/v1", dependencies=key)
    api.mount("/page", PageFiles(directory=PAGE))
    api.add_middleware(Admission, api_key, service.max_requests, service.metrics)
    return api


def _own_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=_errors(ErrorBody))

    @router.post(
        "/answer", response_model=AnswerReply, response_model_exclude_none=True, responses=STREAMS
    )
    async def answer(request: AnswerRequest) -> AnswerReply | Response:
        """Answer a question about a picture or an album."""
        if not request.stream:
            return await service.answer(request)
        return await _events(_as_json(event) async for event in service.stream(request))

    @router.post("/rank")
    async def rank(request: RankRequest) -> RankReply:
        """Score candidate answers to a question."""
        return await service.rank(request)

    return router


def _openai_routes(service: Service, name: str) -> APIRouter:
    router = APIRouter(responses=_errors(OpenAiErrorBody))
    model = openai.Model(id=name, created=int(time.time()))

    @router.post(
        "/chat/completions",
        response_model=openai.Completion,
        response_model_exclude_none=True,
        responses=STREAMS,
    )
    async def chat(request: openai.ChatRequest) -> openai.Completion | Response:
        """OpenAI's protocol, with one image for each conversation."""
        question = request.as_question(service.max_tokens)
        if not question.stream:
            return openai.completion(await service.answer(question), name)
        return await _events(openai.chunks(service.stream(question), request, name))

    @router.get("/models")
    async def models() -> openai.Models:
        return openai.Models(data=[model])

    @router.get("/models/{model_id:path}")
    async def one_model(model_id: str) -> openai.Model:
        """The one model, by whatever name."""
        return model

    return router


def _errors(shape: type) -> dict[int | str, Any]:
    return {status: {"model": shape, "description": why} for status, why in ERRORS.items()}


def _as_json(event: str | AnswerReply) -> str:
    if isinstance(event, str):
        return json.dumps({"delta": event})
    return event.model_dump_json(exclude_none=True)


async def _events(data: AsyncIterator[str]) -> Response:
    first = await anext(data)  # until then, a refusal can still have a status of its own

    async def lines() -> AsyncIterator[str]:
        yield f"data: {first}\n\n"
        async for later in data:
            yield f"data: {later}\n\n"

    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=unbuffered, media_type="text/event-stream")
