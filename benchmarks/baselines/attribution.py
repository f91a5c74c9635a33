"""Other libraries' explanations, each as a float [height, width] map of attribution per pixel of the model's input."""

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import sdk
from benchmarks.baselines.bare_model import BareSession

Predictor = Callable[[np.ndarray], np.ndarray]
"""From [batch, height, width, 3] RGB to scores [batch, classes]."""


def create_predictor(path: Path, threads: int | None) -> Predictor:
    session = BareSession(path, threads)
    card = sdk.Explainer(path, "cpu").card
    return lambda pixels: card.compute_scores(session.compute_logits(pixels))


def compute_lime(predict: Predictor, pixels: np.ndarray, targets: Sequence[int], call_count: int) -> list[np.ndarray]:
    """LIME with its default quickshift segments. One sample serves all `targets`."""
    from lime.lime_image import LimeImageExplainer

    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar has no switch
        result = LimeImageExplainer(random_state=0).explain_instance(
            pixels, predict, targets, hide_color=0, top_labels=None, num_samples=call_count, random_seed=0
        )
    areas = np.bincount(result.segments.ravel())
    weights = [[weight for _, weight in sorted(result.local_exp[target])] for target in targets]
    return [(segment_weights / areas)[result.segments] for segment_weights in weights]


def compute_partition_shap(predict: Predictor, pixels: np.ndarray, target: int, call_count: int) -> np.ndarray:
    """The PartitionExplainer of shap."""
    import shap

    explainer = shap.PartitionExplainer(predict, shap.maskers.Image(np.zeros_like(pixels), pixels.shape))
    return explainer(pixels[None], max_evals=call_count, outputs=[target], silent=True).values[0, ..., 0].sum(2)


def compute_kernel_shap(
    predict: Predictor, pixels: np.ndarray, target: int, call_count: int, segment_count: int
) -> np.ndarray:
    """Captum's KernelSHAP on about `segment_count` SLIC superpixels."""
    from captum.attr import KernelShap
    from skimage.segmentation import slic

    torch.manual_seed(0)
    segments = torch.from_numpy(slic(pixels, max(segment_count, 8), start_label=0))[None, ..., None]
    method = KernelShap(lambda images: torch.from_numpy(predict(images.numpy())))
    values = method.attribute(
        torch.tensor(pixels).float()[None], 0, target, feature_mask=segments, n_samples=call_count
    )
    return (values / segments.flatten().bincount()[segments])[0, ..., 0].numpy()


def compute_integrated_gradients(
    network: torch.nn.Module, pixels: np.ndarray, target: int, step_count: int
) -> np.ndarray:
    """Captum's Integrated Gradients on a timm model, from a black image."""
    from captum.attr import IntegratedGradients

    images = normalize_pixels(network, pixels)
    black = normalize_pixels(network, np.zeros_like(pixels))
    values = IntegratedGradients(network).attribute(images, black, target, n_steps=step_count, internal_batch_size=4)
    return values[0].sum(0).detach().numpy()


def compute_grad_cam(network: torch.nn.Module, pixels: np.ndarray, target: int) -> np.ndarray:
    """The GradCAM of pytorch-grad-cam, on the last stage of a timm ResNet."""
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    with GradCAM(network, [network.layer4]) as method:
        return method(normalize_pixels(network, pixels), [ClassifierOutputTarget(target)])[0]


def normalize_pixels(network: torch.nn.Module, pixels: np.ndarray) -> torch.Tensor:
    """Return a timm model's float32 [1, 3, height, width] input for uint8 [height, width, 3] pixels."""
    config = network.pretrained_cfg
    return torch.tensor((pixels / 255 - config["mean"]) / config["std"], dtype=torch.float32).permute(2, 0, 1)[None]
