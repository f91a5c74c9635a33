"""The server's settings. An address that other machines can reach is rejected here, before any socket is opened."""

import ipaddress
import math
import re
from dataclasses import dataclass, field

from sdk.errors import InvalidArgumentError

MEGABYTE = 1 << 20
_MAX_PORT = 65535
_MIN_TOKEN_LENGTH = 16
_MODEL_NAME = re.compile(r"[^/]+")
_TOKEN = re.compile(rf"[!-~]{{{_MIN_TOKEN_LENGTH},}}")  # printable ASCII, which every client can send in a header


@dataclass(frozen=True)
class ServerSettings:
    """The settings of `serve_model`.

    Attributes:
        host: The address to listen on. Unless it is a loopback address, it needs `token` or `allow_unauthenticated`.
        port: The TCP port, or 0 for any free port.
        name: The model's name in the routes of the Open Inference Protocol.
        token: If not None, every request except a health check must have the header `Authorization: Bearer TOKEN`.
        allow_unauthenticated: Whether to serve without a token on any address, and under any host name.
        gallery: Whether figures include patches of the training images.
        max_queue_size: The number of images that may wait for each method. Further requests get status 503.
        max_body_megabytes: The size limit of a request's body. A larger one gets status 413.
        read_timeout: The seconds within which a request's body must arrive. A slower one gets status 408.
        queue_timeout: The seconds that an image may wait in the queue. After that, its request gets status 503.

    Raises:
        InvalidArgumentError: If a value is out of range, or `host` is not a loopback address and there is no token.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    name: str = "model"
    token: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    gallery: bool = False
    max_queue_size: int = 64
    max_body_megabytes: float = 32
    read_timeout: float = 30
    queue_timeout: float = 30

    def __post_init__(self) -> None:
        if not (isinstance(self.port, int) and 0 <= self.port <= _MAX_PORT):
            raise InvalidArgumentError(f"`port=` must be an integer from 0 to {_MAX_PORT}, got {self.port!r}.")
        if not _MODEL_NAME.fullmatch(self.name):
            raise InvalidArgumentError(f"`name=` must not be empty or contain '/', got {self.name!r}.")
        for name in ("max_queue_size", "max_body_megabytes", "read_timeout", "queue_timeout"):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InvalidArgumentError(f"`{name}=` must be a positive number, got {value!r}.")
        self._check_authentication()

    def _check_authentication(self) -> None:
        if self.token is None:
            if not (self.allow_unauthenticated or is_loopback_host(self.host)):
                raise InvalidArgumentError(
                    f'`host="{self.host}"` accepts requests from other machines. Set a token with `token=`, '
                    "or pass `allow_unauthenticated=True` if the network is trusted."
                )
        elif self.allow_unauthenticated:
            raise InvalidArgumentError("A token conflicts with `allow_unauthenticated=True`. Omit one of them.")
        elif not _TOKEN.fullmatch(self.token):
            raise InvalidArgumentError(
                f"The token must be {_MIN_TOKEN_LENGTH} or more ASCII characters with no whitespace. "
                "Generate one with: openssl rand -hex 32"
            )

    @property
    def max_body_bytes(self) -> int:
        """`max_body_megabytes`, in bytes."""
        return int(self.max_body_megabytes * MEGABYTE)


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback address. No name is resolved, since DNS is not trusted."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
