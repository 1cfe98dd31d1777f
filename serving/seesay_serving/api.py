"""The HTTP routes. They run without Ray Serve too."""

from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer

from seesay.errors import SeesayError
from seesay.inference.engine import Overloaded
from seesay_serving.gate import Gate, overloaded
from seesay_serving.schemas import AnswerReply, AnswerRequest, RankReply, RankRequest, Refusal
from seesay_serving.service import Service

REFUSALS = {
    400: "The image cannot be read.",
    401: "The API key is missing or wrong.",
    413: "The body is too large.",
    422: "A field is missing, unknown or past its limit.",
    503: "The queue is full. See Retry-After.",
}


def build_api(service: Service, api_key: str | None) -> FastAPI:
    api = FastAPI(title="seesay", version=version("seesay"), redoc_url=None)
    v1 = APIRouter(
        prefix="/v1",
        # The gate checks the key. This only lets /docs ask for it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else [],
        responses={code: {"model": Refusal, "description": why} for code, why in REFUSALS.items()},
    )

    @v1.post("/answer")
    async def answer(request: AnswerRequest) -> AnswerReply:
        """Answer a question about a picture."""
        return await service.answer(request)

    @v1.post("/rank")
    async def rank(request: RankRequest) -> RankReply:
        """Score candidate answers to a question about a picture."""
        return await service.rank(request)

    @api.get("/healthz")
    @api.get("/readyz")
    async def probe() -> dict[str, str]:
        """Passes while the model makes progress. No route exists before it has warmed up."""
        if not service.engine.healthy():
            raise HTTPException(503, "the model has stopped making progress")
        return {"status": "ok"}

    api.include_router(v1)
    api.add_middleware(Gate, api_key=api_key, metrics=service.metrics, endpoints={"answer", "rank"})
    for kind in (SeesayError, Overloaded, RequestValidationError):
        api.add_exception_handler(kind, _refuse)
    return api


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, Overloaded):
        full = overloaded()
        return JSONResponse({"detail": full.detail}, full.status_code, full.headers)
    if not isinstance(error, RequestValidationError):
        return JSONResponse({"detail": str(error)}, 400)
    # FastAPI's own reply would send the input back, picture and all.
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"][1:])).encode(errors="replace").decode()[:100]
    if not place or fault["type"] == "json_invalid":
        detail = "the body must be a JSON object, sent with Content-Type: application/json"
    elif fault["type"] == "string_pattern_mismatch":
        detail = f"{place} is empty"
    else:
        detail = f"{place}: {fault['msg']}"
    return JSONResponse({"detail": detail}, 422)
