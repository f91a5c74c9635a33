"""OpenVINO XAI, with its default method and precision."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch


def create_openvino_job(network: torch.nn.Module, images: torch.Tensor, onnx_path: Path) -> Callable[[], object]:
    """Return a function that explains one class for normalized `images`. The network is exported to `onnx_path`."""
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("Uninstall openvino-telemetry: it reports usage as soon as OpenVINO is imported.")
    import openvino
    import openvino_xai
    from openvino_xai.explainer.explainer import ExplainMode

    torch.onnx.export(network, (images,), onnx_path, external_data=False, verbose=False)
    model = openvino.Core().read_model(onnx_path)
    explainer = openvino_xai.Explainer(model, openvino_xai.Task.CLASSIFICATION, explain_mode=ExplainMode.WHITEBOX)
    return partial(explainer, images.numpy(), targets=0, colormap=False, resize=False)
