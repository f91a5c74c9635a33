"""Connecting to a Ray cluster, or starting a private local one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

from sdk.core.dependencies import import_optional
from sdk.errors import SidelightError, summarize_error


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[ModuleType]:
    """Yield the initialized `ray` module. A connection that this process already has is reused and left open.

    Args:
        address: Address of the cluster. Defaults to `RAY_ADDRESS`, or else a private local instance.

    Raises:
        MissingDependencyError: Ray Data is not installed.
        SidelightError: No cluster responds at the address.
    """
    ray = import_optional("ray", "ray")
    import_optional("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return

    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        _start_private_instance(ray)
    else:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise SidelightError(f"No Ray cluster responds at {address} ({summarize_error(error)}).") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _start_private_instance(ray: ModuleType) -> None:
    # By default Ray listens on every interface. Its API server, which jobs do not need, also queries three cloud
    # metadata services, even with usage statistics disabled. Neither has a public option, so this patches private
    # names, and pyproject.toml caps Ray at the newest minor version that was tested.
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
    ):
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
