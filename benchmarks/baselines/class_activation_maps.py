"""The one-pass methods of pytorch-grad-cam, on a SIDE model's own backbone and head."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import nn

import export
from benchmarks.harness.models import run_torch_model

# Class names in pytorch_grad_cam.
ONE_PASS_METHODS = (
    "GradCAM",
    "GradCAMPlusPlus",
    "XGradCAM",
    "HiResCAM",
    "GradCAMElementWise",
    "LayerCAM",
    "EigenCAM",
    "EigenGradCAM",
)


class _HeadLogits(nn.Module):
    """From features to logits, with the features as the output of a layer that can be hooked."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.feature_layer = nn.Identity()
        self.head = head

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(self.feature_layer(features.detach().requires_grad_()))["logits"]


def compute_class_activation_maps(
    model: export.SideModel, pixels: np.ndarray, class_indices: Sequence[int], method_names: Sequence[str]
) -> dict[str, list[np.ndarray]]:
    """Return each method's float32 [height, width] map for each class, from one pass of the backbone."""
    import pytorch_grad_cam
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    _, features = run_torch_model(model, pixels[None])
    network = _HeadLogits(model.head)
    heatmaps: dict[str, list[np.ndarray]] = {name: [] for name in method_names}
    for name in method_names:
        method = getattr(pytorch_grad_cam, name)(network, [network.feature_layer])
        for class_index in class_indices:
            cells = method(features, [ClassifierOutputTarget(class_index)])[0]
            image = Image.fromarray(cells.astype(np.float32)).resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
            heatmaps[name].append(np.asarray(image))
        # The method's own context manager would suppress an IndexError.
        method.activations_and_grads.release()
    return heatmaps
