"""Turns every fault into a status and one sentence, in the shape that the route's clients read."""

import logging
import traceback
from typing import Any

from fastapi.exceptions import RequestValidationError
from PIL.Image import DecompressionBombError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from seesay.errors import SeesayError
from seesay.inference.engine import Overloaded
from seesay_serving.limits import RETRY_AFTER_S

EXPECTED = (HTTPException, SeesayError, Overloaded, RequestValidationError, ValidationError)
OPENAI_ROUTES = ("/v1/chat/", "/v1/models")
OPENAI_CODES = {401: "invalid_api_key", 413: "request_too_large", 503: "overloaded"}

log = logging.getLogger("ray.serve")  # Serve adds the request's id to each line


class ErrorBody(BaseModel):
    detail: str


class OpenAiError(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class OpenAiErrorBody(BaseModel):
    error: OpenAiError


def error_response(error: Exception, path: str) -> JSONResponse:
    fault = _as_http(error)
    # It may quote a name from the request, which can be long, or not even text.
    status, detail = fault.status_code, fault.detail[:500].encode(errors="replace").decode()
    if not any(route in path for route in OPENAI_ROUTES):
        return JSONResponse({"detail": detail}, status, fault.headers)
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = OpenAiError(message=detail, type=kind, code=OPENAI_CODES.get(status)).model_dump()
    return JSONResponse({"error": body}, 400 if status == 422 else status, fault.headers)


def _as_http(error: Exception) -> HTTPException:
    match error:
        case HTTPException():
            return error
        case Overloaded():
            retry = {"Retry-After": str(RETRY_AFTER_S)}
            return HTTPException(503, "the queue is full; try again", retry)
        case SeesayError():
            too_large = isinstance(error.__cause__, DecompressionBombError)
            return HTTPException(413 if too_large else 400, str(error))
        case RequestValidationError():  # FastAPI's own reply would send the picture back
            fault = error.errors()[0]
            return HTTPException(422, _describe(fault["loc"][1:], fault))
        case ValidationError():
            return HTTPException(422, _describe(error.errors()[0]["loc"], error.errors()[0]))
    # Only the type and the place: an error's message may quote what a user sent.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s at\n%s", type(error).__name__, frames)
    return HTTPException(500, "the server failed; its log has the cause, under X-Request-ID")


def _describe(location: tuple[int | str, ...], fault: Any) -> str:
    place = ".".join(map(str, location))[:100]
    if not place or fault["type"] == "json_invalid":
        return "the body must be a JSON object, sent with Content-Type: application/json"
    if fault["type"] == "string_pattern_mismatch":
        return f"{place} is empty"
    return f"{place}: {fault['msg']}"
