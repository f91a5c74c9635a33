"""The throughput of a directory job beside a plain loop and a DataLoader with Grad-CAM, and its scaling."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sdk
from benchmarks.baselines.bare_model import BareSession, create_dense_classifier, export_dense_classifier
from benchmarks.harness.datasets import Dataset, encode_camera_jpeg, link_repeated_images, list_images
from benchmarks.harness.models import ModelFiles, train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.processes import measure_command_memory, run_command
from benchmarks.harness.reporting import print_heading, print_metric
from benchmarks.harness.requirements import check_installed
from benchmarks.harness.timing import Job, compare_durations

_MAX_PEER_IMAGE_COUNT = 16


class ImageDataset(torch.utils.data.Dataset):
    """Images as float32 [3, height, width], decoded at full size as torchvision does."""

    def __init__(self, paths: list[Path], size: tuple[int, int]) -> None:
        self._paths = paths
        self._size = size

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self._paths[index]).convert("RGB").resize(self._size[::-1], Image.Resampling.BILINEAR)
        return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255


def run_benchmark(options: Options) -> None:
    files, dataset = train_reference_model(options)
    coco_paths = list_images(options.data_directory / "coco40")
    camera_path = options.work_directory / "camera.jpg"
    camera_path.write_bytes(encode_camera_jpeg(coco_paths[1], *options.select((4000, 3000), (640, 480))))
    report_throughput(options, files, "COCO", coco_paths, options.select(600, 8))
    report_throughput(options, files, "camera", [camera_path], options.select(60, 2))
    report_scaling(options, files, dataset)


def create_bare_job(model_path: Path, paths: list[Path], size: tuple[int, int]) -> Job:
    """The fastest plain loop found: a thread for each core, with Pillow's draft mode and single-threaded inference."""
    session = BareSession(model_path, threads=1)
    height, width = size

    def classify_image(path: Path) -> np.ndarray:
        image = Image.open(path)
        image.draft("RGB", (2 * width, 2 * height))
        pixels = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))
        return session.compute_logits(pixels[None])

    def classify_images() -> list[np.ndarray]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
            return list(executor.map(classify_image, paths))

    return classify_images


def create_grad_cam_job(files: ModelFiles, paths: list[Path], size: tuple[int, int]) -> Job:
    from pytorch_grad_cam import GradCAM

    network = create_dense_classifier(files)
    method = GradCAM(network, [network[0]])
    loader = torch.utils.data.DataLoader(
        ImageDataset(paths, size), batch_size=4, num_workers=1, persistent_workers=True
    )
    return lambda: [method(batch, None) for batch in loader]


def report_throughput(options: Options, files: ModelFiles, name: str, sources: list[Path], image_count: int) -> None:
    explainer = sdk.Explainer(files.onnx_path, "cpu")
    size = explainer.card.preprocessing.size
    directory = options.work_directory / "links"
    output_path = options.work_directory / "records.jsonl"
    paths = link_repeated_images(directory, sources, image_count)

    def run_without_resuming(job: Job) -> None:
        output_path.unlink(missing_ok=True)
        job()

    own_jobs = {
        "Python": partial(sdk.explain_folder, explainer, directory, output_path),
        "the command": partial(
            run_command, "explain", files.onnx_path, directory, "--device", "cpu", "-o", output_path
        ),
    }
    jobs = {title: partial(run_without_resuming, job) for title, job in own_jobs.items()}
    jobs["bare"] = create_bare_job(export_dense_classifier(options, files), paths, size)
    peer_paths = paths[:_MAX_PEER_IMAGE_COUNT]
    if check_installed("pytorch_grad_cam"):
        jobs["peer"] = create_grad_cam_job(files, peer_paths, size)
    durations = compare_durations(jobs, options.select(3, 1))
    print_heading(f"{image_count} {name} JPEGs")
    print_metric("bare loop", image_count / durations["bare"], "images/s")
    for title in own_jobs:
        throughput = image_count / durations[title]
        print_metric(title, throughput, "images/s")
        print_metric("  of the bare loop", 100 * durations["bare"] / durations[title], "%", (">=", 85))
        if "peer" in durations:
            speedup = throughput * durations["peer"] / len(peer_paths)
            print_metric("  over a DataLoader with pytorch-grad-cam", speedup, "×", (">=", 20))


def report_scaling(options: Options, files: ModelFiles, dataset: Dataset) -> None:
    directory = options.work_directory / "links"
    output_path = options.work_directory / "records.jsonl"
    durations = []
    peaks = []
    print_heading("Scaling")
    for image_count in options.select((700, 7000), (2, 20)):
        link_repeated_images(directory, list_images(dataset.test_directory), image_count)
        output_path.unlink(missing_ok=True)
        start_time = time.perf_counter()
        peaks.append(
            measure_command_memory("explain", files.onnx_path, directory, "-o", output_path, "--device", "cpu")
        )
        durations.append(time.perf_counter() - start_time)
        print_metric(f"the command on {image_count} images, in {peaks[-1]:.0f} MB", durations[-1], "s")
    print_metric("ten times the images: time", durations[1] / durations[0], "×", ("<=", 11))
    print_metric("  peak memory", peaks[1] / peaks[0], "×", ("<=", 1.05))
