"""Who may call the server.

A loopback address does not keep out a web page in the operator's browser. The page can send a cross-site POST, which
has an `Origin` header, or point its own domain at 127.0.0.1 (DNS rebinding), which shows in the `Host` header.
"""

import hmac
import re
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from sdk.server.settings import ServerSettings, is_loopback_host

_PORT_SUFFIX = re.compile(r":\d+$")


def check_access(headers: Headers, settings: ServerSettings, is_health_check: bool) -> None:
    """Check a request's headers. A health check needs no token, so that an orchestrator can send it.

    Raises:
        HTTPException: 401 if the token is missing or wrong; 403 if there is none and a web page may be the sender.
    """
    if settings.token is not None:
        if not is_health_check:
            _check_token(headers.get("authorization", ""), settings.token)
        return
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise HTTPException(HTTPStatus.FORBIDDEN, "A server with no token does not accept requests from web pages.")
    host = _PORT_SUFFIX.sub("", headers.get("host", "localhost")).strip("[]")
    if not (settings.allow_unauthenticated or is_loopback_host(host)):
        raise HTTPException(
            HTTPStatus.FORBIDDEN,
            f"The Host header must be localhost or a loopback address, got {host!r}. "
            "Behind a proxy, start the server with a token.",
        )


def _check_token(authorization: str, token: str) -> None:
    scheme, _, credentials = authorization.partition(" ")
    is_equal = hmac.compare_digest(credentials.strip().encode(), token.encode())
    if not is_equal or scheme.lower() != "bearer":
        raise HTTPException(
            HTTPStatus.UNAUTHORIZED,
            "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'.",
            {"WWW-Authenticate": "Bearer"},
        )
