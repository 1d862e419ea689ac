"""What every request passes first: the key, the limit on its size, and a watch for a client that hangs up."""

from __future__ import annotations

import asyncio
import hmac
from contextvars import ContextVar
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse

from ex_kernels.transformers.commands.requests import Refusal

# Done once the current request's client has its answer or is gone.
request_over: ContextVar[asyncio.Future[None]] = ContextVar("request_over")


def error_response(refusal: Refusal) -> JSONResponse:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    message = str(refusal).encode(errors="replace").decode()  # it may quote a lone surrogate
    headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
    return JSONResponse({"error": {"message": message, "type": kind}}, refusal.status, headers)


class Gate:
    """ASGI middleware."""

    def __init__(self, app: Any, api_key: str | None, max_bytes: int) -> None:
        self._app, self._api_key, self._max_bytes = app, api_key, max_bytes

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._check_headers(Request(scope))
            body = await self._read_body(receive)
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)
        if body is None:
            return None
        unread = [{"type": "http.request", "body": body}]
        over = asyncio.ensure_future(receive())  # all that can follow the body is the disconnect

        async def replay() -> Any:
            return unread.pop() if unread else await asyncio.shield(over)

        request_over.set(over)
        try:
            await self._app(scope, replay, send)
        finally:
            over.cancel()

    def _check_headers(self, request: Request) -> None:
        if self._api_key is not None and request.scope["path"] != "/health":
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                raise Refusal("the API key is wrong or missing; send the header 'Authorization: Bearer KEY'", 401)
        self._check_size(int(request.headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refusal(f"the request is larger than the limit of {self._max_bytes} bytes", 413)

    async def _read_body(self, receive: Any) -> bytes | None:
        """None if the client leaves first."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)
        return None
