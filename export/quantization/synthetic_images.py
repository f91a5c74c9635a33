"""Generated images that drive a network's tensors to magnitudes like those that real images produce.

They follow the dead leaves model: opaque shapes with scale-invariant sizes, which give the sharp edges, flat regions
and power-law spectrum of natural images. That suffices for fp16, which needs only each tensor's order of magnitude.

On eight COCO images, no tensor of ResNet-18 or of SAM 2.1's encoder reached twice its magnitude on these images. fp16
conversion allows a factor of eight.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

_CANVAS_EDGE_LENGTH = 512
_MIN_RADIUS = 2
_MAX_RADIUS = 200
# Successive images cycle through these, from cluttered to nearly plain.
_SHAPE_COUNTS = (1000, 30, 200, 6)
_MAX_CHROMA_DEVIATION = 100
_NOISE_DEVIATION = 4


def generate_synthetic_images(size: tuple[int, int], count: int) -> NDArray[np.uint8]:
    """Return deterministic RGB images, uint8 [count, height, width, 3], for a `size` of (height, width)."""
    rng = np.random.default_rng(0)
    height, width = size
    images = np.empty((count, height, width, 3), np.uint8)
    for index in range(count):
        canvas = _draw_shapes(_SHAPE_COUNTS[index % len(_SHAPE_COUNTS)], rng)
        pixels = np.asarray(canvas.resize((width, height), Image.Resampling.BILINEAR))
        images[index] = (pixels + rng.normal(0, _NOISE_DEVIATION, pixels.shape)).clip(0, 255)
    return images


def _draw_shapes(shape_count: int, rng: np.random.Generator) -> Image.Image:
    canvas = Image.new("RGB", (_CANVAS_EDGE_LENGTH, _CANVAS_EDGE_LENGTH), _sample_color(rng))
    draw = ImageDraw.Draw(canvas)
    radii = np.exp(rng.uniform(np.log(_MIN_RADIUS), np.log(_MAX_RADIUS), shape_count))
    for radius in np.sort(radii)[::-1]:  # Large shapes are drawn first, so that they do not hide all detail.
        center = rng.uniform(0, _CANVAS_EDGE_LENGTH, 2)
        if rng.random() < 0.5:
            draw.ellipse([*(center - radius), *(center + radius)], fill=_sample_color(rng))
        else:
            vertices = center + rng.normal(0, radius, (3, 2))
            draw.polygon(vertices.ravel().tolist(), fill=_sample_color(rng))
    return canvas


def _sample_color(rng: np.random.Generator) -> tuple[int, ...]:
    """Return a color whose channels are correlated, as in natural images."""
    brightness = rng.uniform(0, 255)
    chroma = rng.normal(0, rng.uniform(0, _MAX_CHROMA_DEVIATION), 3)
    return tuple((brightness + chroma).clip(0, 255).astype(int).tolist())
