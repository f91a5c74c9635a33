"""Running a directory job on Ray Data.

Each worker holds one `Explainer`. Ray schedules the images, and retries those of a worker that dies.
"""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from sdk.core.files import PathLike
from sdk.errors import DatasetError, InvalidArgumentError, ModelError, SidelightError
from sdk.explainer import Explainer, MethodSpec, Target
from sdk.jobs.base import describe_provenance_mismatch
from sdk.jobs.boxes import BoxSource, open_box_source
from sdk.jobs.directory import DirectoryJob, RecordProducer, scan_source
from sdk.jobs.output import run_job
from sdk.jobs.ray_session import connect_to_ray
from sdk.results.paths import check_run_output
from sdk.results.records import Record

# A task must be long enough to amortize scheduling, and short enough to be cheap to retry.
_SINGLE_PASS_IMAGES_PER_TASK = 64
_MULTI_PASS_IMAGES_PER_TASK = 2
_MIN_TASKS_PER_WORKER = 4
_NO_TELEMETRY_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}


@dataclass(frozen=True)
class Cluster:
    """The Ray cluster of a job, and the resources of its workers.

    Attributes:
        address: Address of the cluster. Defaults to the Ray instance that this process has started or joined, then
            to `RAY_ADDRESS`, then to a private local instance.
        workers: Number of workers. Defaults to as many as the cluster's resources allow.
        threads: CPU cores for each worker.
        gpus: Fraction of a GPU for each worker, in [0, 1]: 0.5 puts two workers on each GPU, and 0 uses the CPU.

    Raises:
        InvalidArgumentError: A value is out of range.
    """

    address: str | None = None
    workers: int | None = None
    threads: int = 1
    gpus: float = 0

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InvalidArgumentError(f"`workers=` must be at least 1, got {self.workers}.")
        if self.threads < 1:
            raise InvalidArgumentError(f"`threads=` must be at least 1, got {self.threads}.")
        if not 0 <= self.gpus <= 1:
            raise InvalidArgumentError(f"`gpus=` must be in [0, 1], got {self.gpus}.")


def explain_on_ray(
    model: PathLike,
    folder: PathLike,
    output: PathLike,
    method: MethodSpec = None,
    *,
    target: Target = None,
    boxes: PathLike | None = None,
    bit_depth: int | None = None,
    cluster: Cluster | None = None,
    gallery: bool = True,
    overwrite: bool = False,
) -> Counter[str]:
    """Explain every image in a directory tree on Ray, with the same records and resuming as `explain_folder`.

    Every node must have the model, the images and any figure directory at the same paths.

    Args:
        model: The model file, which each worker loads.
        folder: A directory, which is searched recursively, or one image.
        output: A `.jsonl` or `.parquet` file, an `.html` report, or a directory for the figures.
        method: The explanation method, as in `Explainer.explain`.
        target: The label or index of the class to explain. Defaults to each image's top class.
        boxes: A COCO or MOT file, as in `explain_folder`. Only this process reads it.
        bit_depth: As in `Explainer.explain`.
        cluster: The cluster's address and the workers' resources. Defaults to `Cluster()`.
        gallery: Whether figures and reports show training patches. If false, they contain no training image.
        overwrite: Replace an `output` that this run cannot resume, instead of raising `OutputError`.

    Returns:
        The counts of `explain_folder`.

    Raises:
        InvalidArgumentError: The cluster lacks the resources for the requested workers.
        DatasetError: `folder` contains no images, or a worker cannot access it.
        ModelError: The nodes have different model files.
        OutputError: `output` contains incompatible results, or another process is writing to it.
        SidelightError: The cluster does not respond, or a worker failed. The records written so far are kept.
    """
    if callable(boxes):
        raise InvalidArgumentError("On Ray, `boxes=` must be a COCO or MOT file. For a function, use explain_folder.")
    cluster = cluster or Cluster()
    source = Path(folder).absolute()
    output_path = Path(output)
    check_run_output(source, output_path)
    image_names, skipped_count = scan_source(source)
    box_source = open_box_source(boxes, image_names)
    config = _WorkerConfig(Path(model).absolute(), source, method, target, cluster, box_source, bit_depth, gallery)
    with connect_to_ray(cluster.address) as ray:
        try:
            producer = _RayRecordProducer(ray, config)
            job = DirectoryJob(source, image_names, producer.provenance, producer, box_source, bit_depth)
            counts = run_job(job, output_path, overwrite, model_path=config.model_path, gallery=gallery)
            return counts + Counter(skipped=skipped_count)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]  # the last line of the remote traceback
            raise SidelightError(
                f"A worker failed ({cause}). The records so far are kept: run the same command again to resume."
            ) from error


@dataclass(frozen=True)
class _WorkerConfig:
    """The picklable arguments from which a worker is created."""

    model_path: Path
    source: Path
    method: MethodSpec
    target: Target
    cluster: Cluster
    box_source: BoxSource | None = None
    bit_depth: int | None = None
    gallery: bool = True

    def create_explainer(self) -> Explainer:
        if not self.source.exists():
            raise DatasetError(f"A worker cannot access {self.source}. Put the images at that path on every node.")
        device = "cuda:0" if self.cluster.gpus else "cpu"  # Ray exposes only its own GPU to each worker
        return Explainer(self.model_path, device, self.cluster.threads, bit_depth=self.bit_depth)


class _ProbeResult(NamedTuple):
    provenance: Record
    is_single_pass: bool


def _probe_worker(config: _WorkerConfig) -> _ProbeResult | SidelightError:
    """Runs on a worker. An error is returned, because Ray would wrap a raised one in a remote traceback."""
    try:
        with config.create_explainer() as explainer:
            provenance = explainer.get_provenance(config.method, config.target)
            return _ProbeResult(provenance, explainer.resolve_method(config.method).is_single_pass)
    except SidelightError as error:
        return error


class _Worker:
    """The Ray actor. Names and records are passed as JSON, which encodes any file name and needs no schema."""

    def __init__(self, config: _WorkerConfig, figure_directory: Path | None) -> None:
        # The explainer is released when Ray ends the actor's process.
        self._produce_records = RecordProducer(
            config.create_explainer(), config.source, config.method, config.target, config.box_source, config.gallery
        )
        self._figure_directory = figure_directory

    def __call__(self, batch: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
        records = self._produce_records(map(json.loads, batch["name"]), self._figure_directory)
        return {"record": [json.dumps(record) for record in records]}


class _RayRecordProducer:
    """A `ProduceRecords` function that distributes the images over a pool of workers."""

    def __init__(self, ray: ModuleType, config: _WorkerConfig) -> None:
        self._ray = ray
        self._config = config
        self._remote_options = _build_remote_options(config.cluster)
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._worker_count = _count_workers(node_resources, config.cluster)

        # The model is loaded on a worker, since the driver may lack the GPU that it needs.
        probe = ray.remote(max_calls=1, **self._remote_options)(_probe_worker)
        result = ray.get(probe.remote(config))
        if isinstance(result, SidelightError):
            raise result
        self.provenance: Record = result.provenance
        self._images_per_task = _SINGLE_PASS_IMAGES_PER_TASK if result.is_single_pass else _MULTI_PASS_IMAGES_PER_TASK

    def __call__(self, image_names: Iterable[str], figure_directory: Path | None) -> Iterator[Record]:
        items = [{"name": json.dumps(name)} for name in image_names]
        task_count = max(len(items) // self._images_per_task, _MIN_TASKS_PER_WORKER * self._worker_count)
        task_count = min(task_count, len(items))

        dataset = self._ray.data.from_items(items, override_num_blocks=task_count)
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        dataset.context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        dataset = dataset.map_batches(
            _Worker,
            batch_size=None,
            compute=self._ray.data.ActorPoolStrategy(size=min(self._worker_count, task_count)),
            fn_constructor_args=(self._config, figure_directory.absolute() if figure_directory else None),
            **self._remote_options,
        )
        for batch in dataset.iter_batches(batch_size=None):
            for record in map(json.loads, batch["record"]):
                if mismatch := describe_provenance_mismatch(self.provenance, record):
                    raise ModelError(f"A worker's model has {mismatch}. Put the same files on every node.")
                yield record


def _count_workers(node_resources: list[dict[str, float]], cluster: Cluster) -> int:
    """Return the size of the pool. It is validated here, because Ray waits indefinitely for workers that do not fit."""
    requirements = {"CPU": cluster.threads, "GPU": cluster.gpus}
    capacity = sum(
        int(min(resources.get(name, 0) / amount for name, amount in requirements.items() if amount))
        for resources in node_resources
    )
    min_worker_count = cluster.workers or 1
    if capacity < min_worker_count:
        raise InvalidArgumentError(
            f"The cluster's {len(node_resources)} nodes have room for {capacity} workers with {cluster.threads} CPUs "
            f"and {cluster.gpus:g} GPUs each, but the job needs {min_worker_count}. Reduce `workers=`, `threads=` or "
            "`gpus=`, or add nodes."
        )
    return cluster.workers or capacity


def _build_remote_options(cluster: Cluster) -> dict[str, object]:
    environment = {name: os.environ.get(name, default) for name, default in _NO_TELEMETRY_ENVIRONMENT.items()}
    return {"num_cpus": cluster.threads, "num_gpus": cluster.gpus, "runtime_env": {"env_vars": environment}}
