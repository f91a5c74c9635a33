"""The ASGI application: its routes, and the steps that every request passes through."""

import asyncio
import functools
import importlib.metadata
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from sdk.errors import InvalidArgumentError
from sdk.explainer import Explainer
from sdk.imaging.geometry import Preprocessing
from sdk.methods.base import Explanation
from sdk.methods.registry import METHODS, MethodSpec
from sdk.server import inference_protocol
from sdk.server.access import check_access
from sdk.server.batching import Batcher, BatchKey, RequestImage, Result
from sdk.server.bodies import BodyReader
from sdk.server.metrics import ServerMetrics
from sdk.server.responses import create_error_response, create_json_response
from sdk.server.settings import ServerSettings

_MEDIA_TYPES = {"json": "application/json", "png": "image/png"}
_PARAMETER_NAMES = ("method", "target", "bit_depth")
_MAX_TARGET_LENGTH = 1000  # an unknown label is compared with every label, to suggest similar ones
_CLIENT_CLOSED_REQUEST = 499  # nginx's convention; it appears only in the metrics
_HEALTH_ROUTE_NAME = "health"

_Handler = Callable[[Request], Awaitable[Response]]


class Application:
    """Serves one model. Each method has its own queue, so a slow method does not delay a fast one.

    Args:
        explainer: The model. It is warmed up for `method`.
        method: The method of a request that names none.
        settings: The token and the limits.
    """

    def __init__(self, explainer: Explainer, method: MethodSpec, settings: ServerSettings) -> None:
        self._explainer = explainer
        self._settings = settings
        self._default_method = explainer.resolve_method(method)
        explainer.get_provenance(method)  # a missing segmenter must fail now, and not in every request
        explainer.warmup(method, callers=self._default_method.worker_count)
        self._metrics = ServerMetrics(explainer.card)
        self._body_reader = BodyReader(settings)
        self._batchers: dict[str, Batcher] = {}
        self._get_batcher(self._default_method.name)
        self._routes = self._create_routes()

    def close(self) -> None:
        """Stop the worker threads."""
        for batcher in self._batchers.values():
            batcher.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        request = Request(scope, receive)
        route_name, handler = self._find_route(scope)
        try:
            check_access(request.headers, self._settings, is_health_check=route_name == _HEALTH_ROUTE_NAME)
            self._check_model_name(request.path_params)
            response = await handler(request)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_CLOSED_REQUEST)
        except Exception as error:
            response = create_error_response(error)
        self._metrics.observe_request(route_name, int(response.status_code), time.perf_counter() - start_time)
        await response(scope, receive, send)

    def _create_routes(self) -> list[Route]:
        routes = [Route("/explain", self._explain_file, methods=["POST"], name="explain")]
        for prefix in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{prefix}/infer", self._run_inference, methods=["POST"], name="infer"),
                Route(f"{prefix}/ready", self._get_model_readiness, name=_HEALTH_ROUTE_NAME),
                Route(prefix, self._get_model_metadata, name="metadata"),
            ]
        return [
            *routes,
            Route("/v2/health/live", self._get_liveness, name=_HEALTH_ROUTE_NAME),
            Route("/v2/health/ready", self._get_readiness, name=_HEALTH_ROUTE_NAME),
            Route("/v2", self._get_server_metadata, name="metadata"),
            Route("/metrics", self._get_metrics, name="metrics"),
        ]

    def _find_route(self, scope: Scope) -> tuple[str, _Handler]:
        """Return the name and the handler of the request's route, and add its path parameters to `scope`."""
        for route in self._routes:
            match, route_scope = route.matches(scope)
            if match is Match.FULL:
                scope.update(route_scope)
                return route.name, route.endpoint
            if match is Match.PARTIAL:
                allowed = ", ".join(sorted(route.methods or ()))
                message = f"This route accepts {allowed}."
                return route.name, _create_error_handler(HTTPStatus.METHOD_NOT_ALLOWED, message, {"Allow": allowed})
        message = "There is no such route. POST an image file to /explain, or use the Open Inference Protocol at /v2."
        return "unknown", _create_error_handler(HTTPStatus.NOT_FOUND, message)

    def _check_model_name(self, path_parameters: Mapping[str, str]) -> None:
        expected = {"name": self._settings.name, "version": inference_protocol.MODEL_VERSION}
        for key, value in path_parameters.items():
            if value != expected[key]:
                raise HTTPException(HTTPStatus.NOT_FOUND, f"The model's {key} is {expected[key]!r}, not {value!r}.")

    async def _explain_file(self, request: Request) -> Response:
        parameters = dict(request.query_params)
        output_format = parameters.pop("format", "json")
        if output_format not in _MEDIA_TYPES:
            raise InvalidArgumentError(f"format must be {' or '.join(_MEDIA_TYPES)}, got {output_format!r}.")
        batcher, key = self._parse_parameters(parameters, f".{output_format}")
        batcher.check_capacity()  # under overload, the body is not even buffered

        def create_response(results: list[Result]) -> Response:
            return Response(results[0].content, media_type=_MEDIA_TYPES[output_format])

        async with self._body_reader.read_body(request) as body:
            return await self._explain_images(request, batcher, [memoryview(body)], key, create_response)

    async def _run_inference(self, request: Request) -> Response:
        async with self._body_reader.read_body(request) as body:
            json_length = request.headers.get(inference_protocol.JSON_LENGTH_HEADER)
            inference = inference_protocol.decode_request(memoryview(body), json_length, self._settings.max_queue_size)
            batcher, key = self._parse_parameters(inference.parameters, ".json")
            create_response = functools.partial(inference_protocol.encode_response, self._settings.name, inference)
            return await self._explain_images(request, batcher, inference.images, key, create_response)

    async def _explain_images(
        self,
        request: Request,
        batcher: Batcher,
        images: Sequence[RequestImage],
        key: BatchKey,
        create_response: Callable[[list[Result]], Response],
    ) -> Response:
        """Return the response for all images' results, or the first image's error. A disconnect cancels the rest."""
        futures = batcher.submit_images(images, key)
        disconnect = asyncio.ensure_future(request.receive())  # after the body, no other message can arrive
        disconnect.add_done_callback(lambda _: batcher.cancel_futures(futures))
        results = []
        try:
            for future in futures:
                outcome = await future
                if isinstance(outcome, Response):
                    return outcome
                results.append(outcome)
        except asyncio.CancelledError:
            if disconnect.done():
                raise ClientDisconnect from None
            raise
        finally:
            disconnect.cancel()
        for result in results:
            self._metrics.observe_explanation(result.explanation)
        return create_response(results)

    def _parse_parameters(self, parameters: Mapping[str, object], suffix: str) -> tuple[Batcher, BatchKey]:
        if unknown_names := parameters.keys() - _PARAMETER_NAMES:
            raise InvalidArgumentError(f"The parameters are {', '.join(_PARAMETER_NAMES)}, got {min(unknown_names)!r}.")
        batcher = self._get_batcher(str(parameters.get("method", self._default_method.name)))
        preprocessing = self._parse_preprocessing(parameters.get("bit_depth"))
        return batcher, BatchKey(preprocessing, self._parse_class_index(parameters.get("target")), suffix)

    def _parse_preprocessing(self, bit_depth: object) -> Preprocessing:
        if bit_depth is None:
            return self._explainer.card.preprocessing
        try:
            bit_count = int(str(bit_depth))
        except ValueError:
            raise InvalidArgumentError(f"bit_depth must be an integer, got {bit_depth!r}.") from None
        return self._explainer.with_bit_depth(bit_count).card.preprocessing

    def _parse_class_index(self, value: object) -> int | None:
        if value is None:
            return None
        if type(value) is int:
            return self._explainer.card.get_class_index(value)
        return self._explainer.card.get_class_index(str(value)[:_MAX_TARGET_LENGTH])

    def _get_batcher(self, name: str) -> Batcher:
        """Return a method's batcher, whose workers start on first use."""
        if name in self._batchers:
            return self._batchers[name]
        if name not in METHODS:
            raise InvalidArgumentError(f"method must be one of {', '.join(METHODS)}, got {name!r}.")
        method = self._default_method if name == self._default_method.name else self._explainer.resolve_method(name)
        observe_batch = self._metrics.batch_size.labels(name).observe
        batcher = Batcher(method, self._settings, self._encode_explanation, observe_batch)
        self._metrics.queue_size.labels(name).set_function(batcher.get_queue_size)
        self._batchers[name] = batcher
        return batcher

    def _encode_explanation(self, explanation: Explanation, suffix: str) -> bytes:
        return explanation.encode(suffix, gallery=self._settings.gallery)

    async def _get_liveness(self, request: Request) -> Response:
        return create_json_response({"live": True})

    async def _get_readiness(self, request: Request) -> Response:
        return create_json_response({"ready": True})  # no request is read before the model is warmed up

    async def _get_model_readiness(self, request: Request) -> Response:
        return create_json_response({"name": self._settings.name, "ready": True})

    async def _get_server_metadata(self, request: Request) -> Response:
        version = importlib.metadata.version("sidelight")
        return create_json_response({"name": "sidelight", "version": version, "extensions": ["binary_tensor_data"]})

    async def _get_model_metadata(self, request: Request) -> Response:
        return create_json_response(inference_protocol.describe_model(self._settings.name, self._explainer.card))

    async def _get_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _create_error_handler(status: int, message: str, headers: Mapping[str, str] | None = None) -> _Handler:
    async def raise_error(request: Request) -> Response:
        raise HTTPException(status, message, headers)

    return raise_error
