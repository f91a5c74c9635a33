"""The listening socket, Uvicorn's configuration, and the limits on a connection that Uvicorn lacks."""

import asyncio
import math
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sdk.errors import InvalidArgumentError
from sdk.explainer import Explainer
from sdk.methods.registry import MethodSpec
from sdk.server.application import Application
from sdk.server.settings import ServerSettings

_MAX_HEADER_BYTES = 64 << 10
_MAX_FINAL_BATCH_SECONDS = 60  # at shutdown, for the batch that starts just before the queue timeout


class _LimitedProtocol(HttpToolsProtocol):
    """Limits the size and duration of a request's headers, which arrive before the application sees the request.

    Any byte cancels Uvicorn's keep-alive timer. This timer stops only for complete headers, so it also ends the upload
    of a body that was rejected.
    """

    _header_timer: asyncio.TimerHandle
    _is_reading_headers = False
    _header_byte_count = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        if self._is_reading_headers:
            self._header_byte_count += len(data)
        super().data_received(data)
        if self._is_reading_headers and self._header_byte_count > _MAX_HEADER_BYTES:
            self.send_400_response(f"The request's headers exceed {_MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._is_reading_headers = True
        self._header_byte_count = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_reading_headers = False
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def _start_header_timer(self) -> None:
        # The connection may be idle for one keep-alive timeout, and the headers may take as long again.
        self._header_timer = self.loop.call_later(2 * self.timeout_keep_alive, self._abort_unless_serving)

    def _abort_unless_serving(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()


def run_server(
    explainer: Explainer, method: MethodSpec, settings: ServerSettings, on_ready: Callable[[str], object] | None
) -> None:
    """Implement `serve_model`."""
    with _create_listener(settings) as listener, closing(Application(explainer, method, settings)) as application:
        config = uvicorn.Config(
            application,
            http=_LimitedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=math.ceil(settings.read_timeout),
            timeout_graceful_shutdown=math.ceil(
                settings.read_timeout + settings.queue_timeout + _MAX_FINAL_BATCH_SECONDS
            ),
        )
        server = uvicorn.Server(config)
        # After its shutdown, Uvicorn raises the signal again. The default handler would skip the caller's cleanup.
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        try:
            if on_ready:
                on_ready(_format_url(listener))
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


def _create_listener(settings: ServerSettings) -> socket.socket:
    host = "127.0.0.1" if settings.host.lower() == "localhost" else settings.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, settings.port), family=family)
    except OSError as error:
        raise InvalidArgumentError(
            f'Cannot listen on `host="{settings.host}"` and `port={settings.port}`: {error.strerror}. '
            "Select another address or port."
        ) from error
    # Connections inherit this. A response is two writes, and Nagle's algorithm would delay the second.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
