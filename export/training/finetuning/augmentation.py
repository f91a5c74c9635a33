"""Batched augmentation that preserves the label: by default it neither mirrors an image nor changes its hue."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MAX_ROTATION = math.radians(10)
_MAX_LOG_SCALE = 0.15
_MAX_LOG_ASPECT_RATIO = 0.1
_MAX_TRANSLATION = 0.06  # as a fraction of the edge length
_MAX_LOG_BRIGHTNESS = 0.4
_MAX_LOG_CONTRAST = 0.3
_MAX_LOG_GAMMA = 0.3
_OCCLUSION_PROBABILITY = 0.2
_OCCLUSION_EDGE_RANGE = (0.2, 0.5)
_PARTIAL_VIEW_PROBABILITY = 0.1
_PARTIAL_VIEW_EDGE_RANGE = (0.4, 0.8)
_FILL_RANGE = (0.3, 0.7)


def augment_batch(pixels: Tensor, rng: torch.Generator, mirror: bool = False) -> tuple[Tensor, Tensor]:
    """Warp each image, change its exposure, and hide a part of some images.

    Args:
        pixels: uint8 RGB [batch, height, width, 3], on any device.
        rng: A CPU generator, so that all devices draw the same values.
        mirror: Whether to flip half of the images horizontally.

    Returns:
        The float32 pixels [batch, height, width, 3] in [0, 255], and bool [batch, 1, height, width] that is true
        where they are hidden.
    """
    images = pixels.permute(0, 3, 1, 2) / 255
    images = _change_exposure(_warp_images(images, rng, mirror), rng)
    is_hidden = _sample_hidden_pixels(images, rng)
    fill = _sample_uniform(images, rng, *_FILL_RANGE)
    return 255 * torch.where(is_hidden, fill, images).permute(0, 2, 3, 1), is_hidden


def _sample_uniform(images: Tensor, rng: torch.Generator, low: float, high: float) -> Tensor:
    """Return one value for each image, as [batch, 1, 1, 1]."""
    return torch.empty(len(images), 1, 1, 1).uniform_(low, high, generator=rng).to(images.device)


def _sample_factor(images: Tensor, rng: torch.Generator, max_log: float) -> Tensor:
    return _sample_uniform(images, rng, -max_log, max_log).exp()


def _warp_images(images: Tensor, rng: torch.Generator, mirror: bool) -> Tensor:
    height, width = images.shape[2:]
    angle = _sample_uniform(images, rng, -_MAX_ROTATION, _MAX_ROTATION)
    y_scale = _sample_factor(images, rng, _MAX_LOG_SCALE)
    x_scale = y_scale * _sample_factor(images, rng, _MAX_LOG_ASPECT_RATIO)
    if mirror:
        x_scale = torch.where(_sample_uniform(images, rng, 0, 1) < 0.5, -x_scale, x_scale)
    x_shift, y_shift = (2 * _sample_uniform(images, rng, -_MAX_TRANSLATION, _MAX_TRANSLATION) for _ in range(2))
    x_row = x_scale * angle.cos(), -x_scale * angle.sin() * height / width, x_shift
    y_row = y_scale * angle.sin() * width / height, y_scale * angle.cos(), y_shift
    matrices = torch.cat([*x_row, *y_row], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    # Reflection would show mirrored content.
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _change_exposure(images: Tensor, rng: torch.Generator) -> Tensor:
    """Apply one affine map to all channels of a pixel, which preserves its hue."""
    mean = images.mean((1, 2, 3), keepdim=True).clamp(min=1 / 255)
    new_mean = mean ** _sample_factor(images, rng, _MAX_LOG_GAMMA) * _sample_factor(images, rng, _MAX_LOG_BRIGHTNESS)
    gain = new_mean / mean * _sample_factor(images, rng, _MAX_LOG_CONTRAST)
    return ((images - mean) * gain + new_mean).clamp(0, 1)


def _sample_hidden_pixels(images: Tensor, rng: torch.Generator) -> Tensor:
    choice = _sample_uniform(images, rng, 0, 1)
    occlusions = (choice < _OCCLUSION_PROBABILITY) & _sample_rectangles(images, rng, _OCCLUSION_EDGE_RANGE)
    surroundings = (choice > 1 - _PARTIAL_VIEW_PROBABILITY) & ~_sample_rectangles(images, rng, _PARTIAL_VIEW_EDGE_RANGE)
    return occlusions | surroundings


def _sample_rectangles(images: Tensor, rng: torch.Generator, edge_range: tuple[float, float]) -> Tensor:
    def sample_interval(pixel_count: int) -> Tensor:
        length = _sample_uniform(images, rng, *edge_range)
        start = (1 - length) * _sample_uniform(images, rng, 0, 1)
        positions = torch.linspace(0, 1, pixel_count, device=images.device)
        return (start <= positions) & (positions <= start + length)

    return sample_interval(images.shape[2]).transpose(2, 3) & sample_interval(images.shape[3])
