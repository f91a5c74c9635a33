"""SIDE's latency beside the bare backbone and the peers, and the latency of preprocessing beside Pillow's."""

import copy
import io
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sdk
from benchmarks.baselines.bare_model import BareSession, create_dense_classifier, export_dense_classifier
from benchmarks.baselines.openvino_explainer import create_openvino_job
from benchmarks.harness.datasets import encode_camera_jpeg
from benchmarks.harness.models import ModelFiles, require_backbone, train_reference_model
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_metric
from benchmarks.harness.requirements import check_installed
from benchmarks.harness.timing import Job, compare_latencies

# The least ratio of each peer's latency to `explain`'s.
_MIN_SPEEDUPS = {"OpenVINO XAI": 2, "Captum's LayerGradCam": 6, "pytorch-grad-cam's GradCAM": 20}


def run_benchmark(options: Options) -> None:
    files, _ = train_reference_model(options)
    explainer = sdk.Explainer(files.onnx_path, "cpu")
    image_path = options.data_directory / "dashcam/test4.jpg"
    print_heading(f"{require_backbone(options).backbone}, {explainer.card.precision}, {explainer.runtime}")
    report_overhead(options, files, explainer, image_path)
    report_peers(options, files, explainer, sdk.preprocess_image(image_path, explainer.card.preprocessing))
    report_preprocessing(options, explainer, image_path)


def report_overhead(options: Options, files: ModelFiles, explainer: sdk.Explainer, image_path: Path) -> None:
    preprocessing = explainer.card.preprocessing
    session = BareSession(export_dense_classifier(options, files))
    pixels = sdk.preprocess_image(image_path, preprocessing)

    def resize_and_classify(array: np.ndarray) -> np.ndarray:
        return session.compute_logits(sdk.preprocess_image(array, preprocessing)[None])

    jobs = {"bare": partial(session.compute_logits, pixels[None]), "explain": partial(explainer.explain, pixels)}
    arrays = {f"{w}×{h}": np.asarray(Image.open(image_path).resize((w, h))) for w, h in ((500, 375), (1920, 1080))}
    for name, array in arrays.items():
        jobs[f"explain {name}"] = partial(explainer.explain, array)
        jobs[f"bare {name}"] = partial(resize_and_classify, array)
    latencies = compare_latencies(jobs, options.select(400, 2), pause_seconds=options.select(0.05, 0))
    print_metric("bare classifier", latencies["bare"], "ms")
    print_metric("explain, an array of the input's size", latencies["explain"], "ms")
    print_metric("  over the bare classifier", latencies["explain"] / latencies["bare"], "×", ("<=", 1.05))
    for name in arrays:
        latency = latencies[f"explain {name}"]
        print_metric(f"explain, a {name} array", latency, "ms")
        print_metric("  over the bare classifier", latency / latencies["bare"], "×")
        print_metric("  over the bare classifier with the same resize", latency / latencies[f"bare {name}"], "×")


def report_peers(options: Options, files: ModelFiles, explainer: sdk.Explainer, pixels: np.ndarray) -> None:
    network = create_dense_classifier(files)
    images = (torch.tensor(pixels).permute(2, 0, 1)[None] / 64 - 2).contiguous()
    jobs: dict[str, Job] = {"explain": partial(explainer.explain, pixels)}
    if check_installed("openvino_xai"):
        jobs["OpenVINO XAI"] = create_openvino_job(network, images, options.work_directory / "openvino.onnx")
    if check_installed("captum"):
        from captum.attr import LayerGradCam

        jobs["Captum's LayerGradCam"] = partial(LayerGradCam(network, network[0]).attribute, images, 0)
    if check_installed("pytorch_grad_cam"):
        from pytorch_grad_cam import GradCAM

        hooked_network = copy.deepcopy(network)  # its permanent hooks must not slow Captum
        jobs["pytorch-grad-cam's GradCAM"] = partial(GradCAM(hooked_network, [hooked_network[0]]), images, None)
    latencies = compare_latencies(jobs, options.select(60, 1), pause_seconds=options.select(0.05, 0))
    own_latency = latencies.pop("explain")
    print_metric("explain, interleaved with the peers", own_latency, "ms")
    for name, latency in latencies.items():
        print_metric(f"{name}, {latency:.1f} ms: over explain", latency / own_latency, "×", (">=", _MIN_SPEEDUPS[name]))


def report_preprocessing(options: Options, explainer: sdk.Explainer, image_path: Path) -> None:
    height, width = explainer.card.preprocessing.size
    frame = Image.open(image_path).resize((1920, 1080))
    jpeg = encode_camera_jpeg(image_path, *options.select((4000, 3000), (640, 480)))

    def decode_with_pillow(use_draft: bool) -> np.ndarray:
        image = Image.open(io.BytesIO(jpeg))
        if use_draft:
            image.draft(None, (2 * width, 2 * height))
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))

    cases = {
        "1080p frame": (np.asarray(frame), partial(frame.resize, (width, height), Image.Resampling.BILINEAR)),
        f"camera JPEG of {len(jpeg) / 1e6:.1f} MB": (jpeg, partial(decode_with_pillow, False)),
        "the same, with Pillow's draft mode": (jpeg, partial(decode_with_pillow, True)),
    }
    for name, (image, pillow_job) in cases.items():
        jobs = {"Sidelight": partial(sdk.preprocess_image, image, explainer.card.preprocessing), "Pillow": pillow_job}
        latencies = compare_latencies(jobs, options.select(20, 1))
        speedup = latencies["Pillow"] / latencies["Sidelight"]
        print_metric(f"{name}, {latencies['Sidelight']:.2f} ms: speedup over Pillow", speedup, "×", (">=", 2))
