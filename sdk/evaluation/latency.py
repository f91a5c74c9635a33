"""Latency by stage, and throughput by batch size."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sdk.core import gpu
from sdk.errors import InvalidArgumentError
from sdk.explainer import Explainer, MethodSpec
from sdk.imaging.decoding import ImageLike, read_image
from sdk.models.card import Precision
from sdk.models.classifier import generate_probe_images
from sdk.preprocessing.inputs import preprocess_image, read_crop
from sdk.runtimes.base import PixelFeed

TimedCall = Callable[[], object]

_CONSECUTIVE_CALLS = 5  # of one job before the next job's turn, so that CPU caches are as warm as in production
_DEFAULT_FRAME_SHAPE = (720, 1280)
_MULTI_PASS_CALL_DIVISOR = 100  # an explanation that runs the model many times is timed this much less often
_THROUGHPUT_CALL_DIVISOR = 4  # each batch size processes about `calls` / 4 images


@dataclass(frozen=True)
class StageLatency:
    """The median, 99th percentile and maximum duration of one stage, in milliseconds."""

    p50: float
    p99: float
    worst: float


@dataclass(frozen=True)
class LatencyReport:
    """The result of `measure_latency`.

    Attributes:
        runtime: Name of the runtime.
        precision: Precision of the model.
        size: Width and height of the timed image, in pixels.
        latency_ms: Latency by stage: "decode" (if an image was given), "preprocess", "model", "explain" and, on a
            GPU, "explain, frame on the host".
        throughput: Images per second by batch size, for "model" and, if the method is single-pass, "explain".
    """

    runtime: str
    precision: Precision
    size: tuple[int, int]
    latency_ms: dict[str, StageLatency]
    throughput: dict[int, dict[str, float]]

    def to_dict(self) -> dict[str, object]:
        """Return the mapping that `sidelight bench --json` prints."""
        throughput = {str(batch_size): dict(rates) for batch_size, rates in self.throughput.items()}
        return asdict(self) | {"size": list(self.size), "throughput": throughput}


def measure_latency(
    explainer: Explainer,
    image: ImageLike | None = None,
    method: MethodSpec = None,
    calls: int = 200,
    *,
    bit_depth: int | None = None,
) -> LatencyReport:
    """Measure the latency of each stage of `explain`, and the throughput at each batch size.

    With a GPU runtime the frame is already on the device, except in the stage "explain, frame on the host".

    Args:
        explainer: The model to time.
        image: The image to explain. Defaults to a generated 1280×720 frame.
        method: As in `Explainer.explain`.
        calls: Number of timed calls per stage. EEAC's "explain" stage runs about a hundredth as often.
        bit_depth: As in `Explainer.explain`.

    Returns:
        The latencies and throughputs.

    Raises:
        InvalidArgumentError: If `calls` is not a positive integer.
        ImageError: If `image` cannot be read.
    """
    if not isinstance(calls, int) or calls < 1:
        raise InvalidArgumentError(f"`calls=` must be a positive integer, got {calls!r}.")
    preprocessing = explainer.with_bit_depth(bit_depth).card.preprocessing
    is_single_pass = explainer.resolve_method(method).is_single_pass
    stages: dict[str, TimedCall] = {}
    if image is None:
        host_frame = generate_probe_images(_DEFAULT_FRAME_SHAPE)[1]
    else:
        host_frame = np.ascontiguousarray(read_image(image, bit_depth=preprocessing.bit_depth).pixels)
        stages["decode"] = partial(read_crop, image, preprocessing)
    frame = host_frame
    if explainer.backend.device_index is not None:
        with gpu.use_device(explainer.backend.device_index):
            frame = gpu.import_cupy().asarray(host_frame)
    explainer.warmup(method)

    stages["preprocess"] = partial(preprocess_image, frame, preprocessing)
    stages["model"] = create_bare_call(explainer, frame, 1)
    explain_stages: dict[str, TimedCall] = {"explain": partial(explainer.explain, frame, method)}
    if frame is not host_frame:
        explain_stages["explain, frame on the host"] = partial(explainer.explain, host_frame, method)
    if is_single_pass:
        durations = time_interleaved(stages | explain_stages, calls)
    else:
        durations = time_interleaved(stages, calls)
        durations |= time_interleaved(explain_stages, 1 + calls // _MULTI_PASS_CALL_DIVISOR)

    height, width = host_frame.shape[:2]
    return LatencyReport(
        runtime=explainer.runtime,
        precision=explainer.card.precision,
        size=(width, height),
        latency_ms={
            stage: StageLatency(*np.percentile(values, (50, 99, 100)).tolist()) for stage, values in durations.items()
        },
        throughput=_measure_throughput(explainer, frame, method, calls),
    )


def time_interleaved(
    jobs: Mapping[str, TimedCall], call_count: int, pause_seconds: float = 0
) -> dict[str, NDArray[np.float64]]:
    """Time several jobs in turns, so that a change in the machine's speed affects all of them alike.

    Args:
        jobs: The functions to time, by name.
        call_count: Number of timed calls per job. Each turn starts with one more call, which is not timed.
        pause_seconds: Idle time before each turn.

    Returns:
        Each job's durations in milliseconds, float64 `[call_count]`.
    """
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    for completed_count in range(0, call_count, _CONSECUTIVE_CALLS):
        for name, job in jobs.items():
            time.sleep(pause_seconds)
            job()
            for _ in range(min(_CONSECUTIVE_CALLS, call_count - completed_count)):
                start_time = time.perf_counter()
                job()
                durations[name].append(1000 * (time.perf_counter() - start_time))
    return {name: np.array(values) for name, values in durations.items()}


def create_bare_call(explainer: Explainer, frame: ImageLike, batch_size: int) -> TimedCall:
    """Return a function that runs only the runtime, from a preprocessed batch of `frame` to logits on the host."""
    runtime = explainer.backend
    batch = np.repeat(preprocess_image(frame, explainer.card.preprocessing)[None], batch_size, axis=0)
    if runtime.device_index is None:
        return partial(runtime.run, {"image": batch}, ["logits"])
    cupy = gpu.import_cupy()
    with gpu.use_device(runtime.device_index):
        device_batch = cupy.asarray(batch)
    feed = PixelFeed(batch.shape, lambda buffer: cupy.copyto(buffer, device_batch), runtime.device_index)
    return partial(runtime.run, {"image": feed}, ["logits"])


def _measure_throughput(
    explainer: Explainer, frame: ImageLike, method: MethodSpec, call_count: int
) -> dict[int, dict[str, float]]:
    """Return images per second at each power of two up to the runtime's maximum batch size, and at that maximum."""
    max_batch_size = explainer.backend.max_batch_size
    powers_of_two = {2**exponent for exponent in range(max_batch_size.bit_length())}
    throughput = {}
    for batch_size in sorted(powers_of_two | {max_batch_size}):
        jobs = {"model": create_bare_call(explainer, frame, batch_size)}
        if explainer.resolve_method(method).is_single_pass:
            boxes = [read_image(frame).box] * batch_size
            jobs["explain"] = partial(explainer.explain_regions, frame, boxes, method)
        durations = time_interleaved(jobs, 1 + call_count // (_THROUGHPUT_CALL_DIVISOR * batch_size))
        throughput[batch_size] = {
            name: 1000 * batch_size / float(np.median(values)) for name, values in durations.items()
        }
    return throughput
