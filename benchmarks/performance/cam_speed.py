"""The latency of a class activation map beside the same classifier without one, and beside OpenVINO XAI."""

from functools import partial
from pathlib import Path

import onnx
import timm
import torch

import sdk
from benchmarks.baselines.bare_model import BareSession
from benchmarks.baselines.openvino_explainer import create_openvino_job
from benchmarks.harness.models import export_classifier
from benchmarks.harness.options import Options
from benchmarks.harness.reporting import print_heading, print_metric
from benchmarks.harness.requirements import check_installed
from benchmarks.harness.timing import Job, compare_latencies

_MAX_OVERHEAD = 1.03
_MIN_SPEEDUP = 2


def run_benchmark(options: Options) -> None:
    name = options.select("resnet50.a1_in1k", "resnet18.a1_in1k")
    path = export_classifier(options, name, options.select("int8", "fp32"))
    explainer = sdk.Explainer(path, "cpu")
    pixels = sdk.preprocess_image(options.data_directory / "dashcam/test4.jpg", explainer.card.preprocessing)
    session = BareSession(write_bare_classifier(path))
    print_heading(f"{name}, {explainer.card.precision}, {explainer.runtime}")

    jobs: dict[str, Job] = {
        "bare": partial(session.compute_logits, pixels[None]),
        "explain": partial(explainer.explain, pixels, "cam"),
        "target": partial(explainer.explain, pixels, "cam", target=0),
    }
    if check_installed("openvino_xai"):
        network = timm.create_model(name, pretrained=True).eval()
        images = (torch.tensor(pixels).permute(2, 0, 1)[None] / 64 - 2).contiguous()
        jobs["peer"] = create_openvino_job(network, images, options.work_directory / "openvino-cam.onnx")
    latencies = compare_latencies(jobs, options.select(400, 2), pause_seconds=options.select(0.05, 0))
    print_metric("bare classifier", latencies["bare"], "ms")
    print_metric("explain, an array of the input's size", latencies["explain"], "ms")
    print_metric("  over the bare classifier", latencies["explain"] / latencies["bare"], "×", ("<=", _MAX_OVERHEAD))
    print_metric("explain with a target, over the bare classifier", latencies["target"] / latencies["bare"], "×")
    if "peer" in latencies:
        speedup = latencies["peer"] / latencies["explain"]
        print_metric(f"OpenVINO XAI, {latencies['peer']:.1f} ms: over explain", speedup, "×", (">=", _MIN_SPEEDUP))


def write_bare_classifier(path: Path) -> Path:
    """Write a model file's graph without the nodes of its map, which ONNX Runtime runs even if it is not requested."""
    bare_path = path.with_stem(f"{path.stem}-bare")
    onnx.utils.extract_model(path, bare_path, ["image"], ["logits"])
    return bare_path
