"""Reading request bodies within limits of size, time and total memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request

from sdk.server.responses import create_overload_error
from sdk.server.settings import MEGABYTE, ServerSettings

_MIN_TOTAL_BYTES = 256 * MEGABYTE
_MIN_BUFFERED_BODY_COUNT = 8


class BodyReader:
    """Reads the bodies of all requests, on the event loop.

    The total is limited in bytes received, not in requests, so a slow client takes no capacity from the others.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._max_body_bytes = settings.max_body_bytes
        self._timeout = settings.read_timeout
        self._available_bytes = max(_MIN_TOTAL_BYTES, _MIN_BUFFERED_BODY_COUNT * settings.max_body_bytes)

    @asynccontextmanager
    async def read_body(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield the body, which counts toward the total until the context exits.

        Raises:
            HTTPException: 408, 413 or 415 for a slow, oversize or encoded body; 503 if the total is exceeded.
            ClientDisconnect: The client closed the connection.
        """
        self._check_headers(request)
        body = bytearray()
        try:
            try:
                await asyncio.wait_for(self._receive_chunks(request, body), self._timeout)
            except asyncio.TimeoutError:
                message = f"The body did not arrive within {self._timeout:g} s; {len(body)} bytes were received."
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message, {"Connection": "close"}) from None
            yield body
        finally:
            self._available_bytes += len(body)

    async def _receive_chunks(self, request: Request, body: bytearray) -> None:
        async for chunk in request.stream():
            self._check_size(len(body) + len(chunk))
            if len(chunk) > self._available_bytes:
                raise create_overload_error("The server's memory for request bodies is full.")
            self._available_bytes -= len(chunk)
            body += chunk

    def _check_headers(self, request: Request) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            message = f"Content-Encoding {encoding!r} is not supported. Send the body uncompressed."
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        if request.headers.get("content-type", "").startswith("multipart/"):
            message = "A multipart form is not supported. Send the file as the body, as curl --data-binary @FILE does."
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            message = f"The body exceeds the limit of {self._max_body_bytes:,} bytes."
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
