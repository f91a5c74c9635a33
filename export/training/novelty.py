"""Fitting of the novelty detector to the training images, and its calibration on held-out images."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from export.data.sampling import group_by_class, subsample_indices
from export.models.activations import Activations
from export.models.heads.base import SideHead, scale_by_sqrt_norm
from export.models.novelty import NoveltyDetector, compute_embeddings
from export.training.activations import compute_activations, iterate_maps
from export.training.extraction import FeatureExtractor
from export.training.feature_cache import FeatureCache

_UNKNOWN_FRACTION = 0.045
"""Of ordinary images. The thresholds reject about 3% more, and at least 90% must be decided."""
_MAX_RANK = 64
_COVARIANCE_FLOOR = 0.3  # of the mean variance, added in every direction
_MAX_FIT_IMAGE_COUNT = 20_000
_MIN_FIT_IMAGES_PER_CLASS = 16
_MAX_QUANTILE_COUNT = 256
_BLANK_CHANNEL_LEVELS = (0, 128, 255)
_BLANK_GRAY_LEVELS = (16, 40, 80, 180, 220)
_NOISE_GRAIN_SIZES = (1, 2, 4)  # in pixels
_NOISE_AMPLITUDES = (24, 64, 127)  # Resizing a large noise image reduces its amplitude.
_NOISE_SAMPLE_COUNT = 3  # New noise is nearer to the mean of several samples than to any one.
_EPSILON = 1e-12


@torch.no_grad()
def fit_novelty_detector(
    head: SideHead,
    cache: FeatureCache,
    train_indices: NDArray[np.intp],
    validation_indices: NDArray[np.intp],
    extractor: FeatureExtractor,
) -> NoveltyDetector:
    """Fit a detector for `head`, on the CPU.

    Args:
        head: The trained head, on the CPU.
        cache: The features and the classes.
        train_indices: The entries that define the classes' means and their covariance.
        validation_indices: The entries that define the scale of novelty.
        extractor: The backbone that filled `cache`, to run on constant and noise images.
    """
    groups = group_by_class(cache.classes, train_indices)
    images_per_class = max(_MAX_FIT_IMAGE_COUNT // len(groups), _MIN_FIT_IMAGES_PER_CLASS)
    by_class = [_embed_entries(head, cache, subsample_indices(group, images_per_class))[0] for group in groups]
    class_means = torch.stack([embeddings.mean(0) for embeddings in by_class])
    basis, shrinkage = _fit_low_rank_whitening(torch.cat([embeddings - embeddings.mean(0) for embeddings in by_class]))
    detector = NoveltyDetector({"center": class_means.mean(0), "basis": basis, "shrinkage": shrinkage})
    detector.register_buffer("class_means", detector.whiten(class_means))
    detector.register_buffer("blank_means", detector.whiten(_embed_blank_images(head, extractor)))

    # A held-out image that resembles a blank one has an infinite ratio, which must not become a finite one's quantile.
    ratios = detector.compute_distance_ratios(*_embed_entries(head, cache, validation_indices))
    ordered = ratios.nan_to_num(posinf=torch.finfo(torch.float32).max / 2).sort().values
    quantiles = ordered[subsample_indices(np.arange(len(ordered)), _MAX_QUANTILE_COUNT)]
    detector.register_buffer("quantiles", quantiles)
    # A new image exceeds the kth largest of n held-out images with probability k / (n + 1).
    unknown_count = max(round(_UNKNOWN_FRACTION * (len(quantiles) + 1)), 1)
    detector.register_buffer("limit", torch.tensor(1 - (unknown_count - 0.5) / len(quantiles)))
    return detector


def compute_labeled_activations(
    head: SideHead, detector: NoveltyDetector | None, cache: FeatureCache, indices: NDArray[np.intp]
) -> Activations:
    """Return the activations and classes of the entries `indices`, and which are unknown if there is a `detector`."""
    is_unknown = (detector(*_embed_entries(head, cache, indices)) > detector.limit).numpy() if detector else None
    return Activations(compute_activations(head, cache, indices).half().numpy(), cache.classes[indices], is_unknown)


def _embed_entries(head: SideHead, cache: FeatureCache, indices: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
    """Return the embeddings [len(indices), channels] and the predicted classes of the entries `indices`."""
    embeddings = []
    predicted_classes = []
    for cells, maps in iterate_maps(head, cache, indices):
        embeddings.append(compute_embeddings(cells, maps))
        predicted_classes.append(head.compute_logits(head.pool_maps(maps)).argmax(1))
    return torch.cat(embeddings), torch.cat(predicted_classes)


def _fit_low_rank_whitening(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Model the covariance as its leading directions plus one variance for all others."""
    variances, directions = torch.linalg.eigh((residuals.T @ residuals).double() / len(residuals))
    rank = min(_MAX_RANK, len(variances) // 2, len(residuals) // 2)
    first_leading = len(variances) - rank
    variances = variances + _COVARIANCE_FLOOR * variances.mean() + _EPSILON
    shrinkage = 1 - (variances[:first_leading].mean() / variances[first_leading:]).sqrt()
    return directions[:, first_leading:].float().contiguous(), shrinkage.float()


def _embed_blank_images(head: SideHead, extractor: FeatureExtractor) -> Tensor:
    """Return the embedding of each constant image, and the mean embedding of each kind of noise."""
    size = extractor.preprocessing.size
    rng = np.random.default_rng(0)
    noise = np.concatenate([_generate_noise_images(size, rng) for _ in range(_NOISE_SAMPLE_COUNT)])
    noise_means = _embed_images(head, extractor, noise).unflatten(0, (_NOISE_SAMPLE_COUNT, -1)).mean(0)
    return torch.cat([_embed_images(head, extractor, _generate_constant_images(size)), noise_means])


def _embed_images(head: SideHead, extractor: FeatureExtractor, pixels: NDArray[np.uint8]) -> Tensor:
    embeddings = []
    for start in range(0, len(pixels), extractor.batch_size):
        cells = scale_by_sqrt_norm(extractor.extract(pixels[start : start + extractor.batch_size]).flatten(1, 2).cpu())
        embeddings.append(compute_embeddings(cells, head.compute_maps(cells)))
    return torch.cat(embeddings)


def _generate_constant_images(size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return images of many colors, as uint8 [count, height, width, 3]."""
    colors = [*itertools.product(_BLANK_CHANNEL_LEVELS, repeat=3), *((level,) * 3 for level in _BLANK_GRAY_LEVELS)]
    return np.stack([np.full((*size, 3), color, np.uint8) for color in colors])


def _generate_noise_images(size: tuple[int, int], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return gray and colored noise of several grain sizes and amplitudes, as uint8 [count, height, width, 3]."""
    height, width = size
    images = []
    for grain, amplitude, channel_shape in itertools.product(_NOISE_GRAIN_SIZES, _NOISE_AMPLITUDES, ((), (3,))):
        shape = (-(-height // grain), -(-width // grain), *channel_shape)
        noise = Image.fromarray(rng.integers(128 - amplitude, 128 + amplitude, shape, np.uint8))
        images.append(np.asarray(noise.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)))
    return np.stack(images)
