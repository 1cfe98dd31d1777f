"""Turns a request away before any work is spent on it: no key, too large, or no room."""

import asyncio
import secrets
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seesay_serving.metrics import Metrics
from seesay_serving.schemas import MAX_BODY_BYTES

MAX_PENDING = 128  # requests that a replica holds at once, running or waiting
RETRY_AFTER_S = 1


def overloaded() -> HTTPException:
    return HTTPException(503, "the queue is full; try again", {"Retry-After": str(RETRY_AFTER_S)})


def _too_large() -> HTTPException:
    return HTTPException(413, f"the body is over {MAX_BODY_BYTES // 2**20} MiB")


class Gate:
    """Guards every path under /v1/, and counts the requests to `endpoints`."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, metrics: Metrics, endpoints: Collection[str]
    ) -> None:
        self.app, self.api_key, self.metrics, self.endpoints = app, api_key, metrics, endpoints
        self.pending = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A route prefix may stand in front.
        _, guarded, endpoint = scope.get("path", "").partition("/v1/")
        if not guarded:
            return await self.app(scope, receive, send)
        started_at, status, size = time.monotonic(), 500, 0

        async def receive_within_limit() -> Message:  # a chunked body states no length
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise _too_large()
            return message

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self.app
        if refusal := self._refusal(Headers(scope=scope)):
            app = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
        self.pending += 1
        try:
            return await app(scope, receive_within_limit, send_and_note_status)
        except asyncio.CancelledError:
            status = 499  # the client left
            raise
        finally:
            self.pending -= 1
            label = endpoint if endpoint in self.endpoints else "other"  # a path is user text
            self.metrics.count_request(label, status, time.monotonic() - started_at)

    def _refusal(self, headers: Headers) -> HTTPException | None:
        if self.api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(token.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                detail = "send the API key as `Authorization: Bearer KEY`"
                return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _too_large()
        return overloaded() if self.pending >= MAX_PENDING else None
