"""Who may call, by key and address; whether a request is admitted; and how it ended."""

import asyncio
import ipaddress
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seesay.errors import SeesayError
from seesay.inference.engine import Overloaded
from seesay_serving import limits
from seesay_serving.errors import error_response
from seesay_serving.metrics import CLIENT_LEFT, ENDPOINTS, ServingMetrics


class Admission:
    """Checks the host's name, and under /v1/ the key, the body's size and the replica's load."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, max_requests: int, metrics: ServingMetrics
    ) -> None:
        self.app, self.metrics = app, metrics
        self.api_key, self.max_requests = api_key, max_requests
        self.requests = self.body_bytes = 0  # held now

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("host", "") if scope["type"] == "http" else ""
        if not (self.api_key or names_this_machine(host)):
            detail = "with no SEESAY_API_KEY, this server answers only as localhost or an address"
            forbidden = error_response(HTTPException(403, detail), scope["path"])
            return await forbidden(scope, receive, send)
        _, guarded, route = scope.get("path", "").partition("/v1/")  # a prefix may stand in front
        if not guarded or scope["type"] != "http":
            return await self.app(scope, receive, send)
        began, status, finished = time.monotonic(), 0, False

        async def noting_send(message: Message) -> None:
            nonlocal status, finished
            status = message.get("status", status)
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            self._check_key(Headers(scope=scope))
            with ExitStack() as held:
                held.enter_context(self._hold(requests=1))
                body = await self._read_body(Request(scope, receive), held)
                await _until_the_client_leaves(self.app, scope, body, receive, noting_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = error_response(error, scope["path"])
            if status:  # a stream has begun, so this is its last event
                event = b"data: %b\n\n" % bytes(response.body)
                await noting_send({"type": "http.response.body", "body": event})
                status = response.status_code
            else:
                await response(scope, receive, noting_send)
        finally:
            endpoint = ENDPOINTS.get(route, "other")  # a path is a user's text
            latency_s = time.monotonic() - began
            self.metrics.count_request(endpoint, status if finished else CLIENT_LEFT, latency_s)
        return None

    def _check_key(self, headers: Headers) -> None:
        if self.api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(token.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                detail = "send the API key as `Authorization: Bearer KEY`"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    @contextmanager
    def _hold(self, requests: int = 0, body_bytes: int = 0) -> Iterator[None]:
        self.requests += requests
        self.body_bytes += body_bytes
        try:
            if self.requests > self.max_requests or self.body_bytes > limits.MAX_HELD_BYTES:
                raise Overloaded
            yield
        finally:
            self.requests -= requests
            self.body_bytes -= body_bytes

    async def _read_body(self, request: Request, held: ExitStack) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                async for piece in request.stream():
                    body += piece
                    _check_size(len(body))  # a chunked body states no length
                    held.enter_context(self._hold(body_bytes=len(piece)))
        except TimeoutError:
            raise HTTPException(408, f"the body took over {limits.BODY_TIMEOUT_S} s") from None
        if sum(map(body.count, (b",", b"[", b"{"))) > limits.MAX_BODY_VALUES:
            detail = f"the body has over {limits.MAX_BODY_VALUES:,} values: send features in base64"
            raise HTTPException(413, detail)
        return bytes(body)


def _check_size(body_bytes: int) -> None:
    if body_bytes > limits.MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over {limits.MAX_BODY_BYTES // 2**20} MiB")


async def _until_the_client_leaves(
    app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send
) -> None:
    """Once the body is read, all that `receive` can still tell is that the client has gone."""
    inbox = asyncio.Queue[Message]()
    inbox.put_nowait({"type": "http.request", "body": body})
    work = asyncio.ensure_future(app(scope, inbox.get, send))
    gone = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            work.result()
    finally:
        work.cancel()
        gone.cancel()


def read_api_key() -> str | None:
    return os.environ.get("SEESAY_API_KEY", "").strip() or None


def key_headers() -> dict[str, str]:
    """What a client with this environment sends."""
    return {"Authorization": f"Bearer {key}"} if (key := read_api_key()) else {}


def require_key_beyond_loopback(host: str | None, api_key: str | None) -> None:
    if not api_key and not _is_loopback(host or ""):
        raise SeesayError(f"other machines can reach {host}: set SEESAY_API_KEY to serve on it")


def names_this_machine(host_header: str) -> bool:
    """A web page can point a name of its own at 127.0.0.1, but not an address or `localhost`."""
    try:
        name = urlsplit(f"//{host_header}").hostname or "localhost"  # HTTP/1.0 may send none
        return f".{name.rstrip('.')}".endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
