"""`serve_model`, the entry point of the server."""

from collections.abc import Callable

from sdk.core.dependencies import import_optional
from sdk.explainer import Explainer
from sdk.methods.registry import MethodSpec
from sdk.server.settings import ServerSettings


def serve_model(
    explainer: Explainer,
    method: MethodSpec = None,
    settings: ServerSettings | None = None,
    *,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve explanations over HTTP until SIGTERM or SIGINT, and then complete the open requests.

    Call it on the main thread, which receives the signals.

    Args:
        explainer: The model.
        method: The method of a request that names none, as in `Explainer.explain`. Any other method that a request
            names has its default settings.
        settings: The address, the token and the limits. By default, the server listens on 127.0.0.1:8000.
        on_ready: Called with the server's URL, when the model is warmed up and connections are accepted.

    Raises:
        InvalidArgumentError: If `method` is invalid, or the address cannot be bound.
        MissingDependencyError: If the `server` extra is not installed.
    """
    process = import_optional("sdk.server.process", "server")
    process.run_server(explainer, method, settings or ServerSettings(), on_ready)
