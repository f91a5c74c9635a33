"""JSON responses, and the status code of each error."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sdk.errors import DeviceError, ImageError, ImageTooLargeError, InvalidArgumentError, SidelightError

logger = logging.getLogger("sidelight")

_MAX_MESSAGE_LENGTH = 500  # a message may quote the request
_RETRY_HEADERS = {"Retry-After": "1"}
# Faults of the request, subclasses first. Only their messages are returned: any other may name a path on the server.
_CLIENT_ERROR_STATUSES = {
    ImageTooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    ImageError: HTTPStatus.BAD_REQUEST,
    InvalidArgumentError: HTTPStatus.BAD_REQUEST,
}


def create_json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response whose body is `content` as JSON."""
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def create_overload_error(reason: str) -> HTTPException:
    """Return the error for a request that may succeed later."""
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, f"{reason} Retry later.", _RETRY_HEADERS)


def create_error_response(error: Exception) -> Response:
    """Return `{"error": message}` with the status code of `error`. A fault of the server is logged."""
    if isinstance(error, HTTPException):
        return _create_message_response(error.detail, error.status_code, error.headers)
    for error_type, status in _CLIENT_ERROR_STATUSES.items():
        if isinstance(error, error_type):
            return _create_message_response(str(error), status)
    logger.error("A request failed: %s", error, exc_info=None if isinstance(error, SidelightError) else error)
    message = f"The server failed with {type(error).__name__}. Its log has the cause."
    if isinstance(error, DeviceError | MemoryError):
        return _create_message_response(message, HTTPStatus.SERVICE_UNAVAILABLE, _RETRY_HEADERS)
    return _create_message_response(message, HTTPStatus.INTERNAL_SERVER_ERROR)


def _create_message_response(message: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
    return create_json_response({"error": message[:_MAX_MESSAGE_LENGTH]}, status, headers)
