"""Scaling samples of more than 8 bits to 8 bits.

A 16-bit container does not state how many of its bits a sensor uses. The white level is the one that the file states,
otherwise that of the given bit depth. It is never derived from the brightest pixel, because one hot pixel would
change it, and a dark image would become bright.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sdk.errors import ImageError
from sdk.imaging.geometry import MAX_BIT_DEPTH

MAX_SAMPLE_VALUE = 2**MAX_BIT_DEPTH - 1
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_UINT8_TO_UINT16_FACTOR = 257
# Hot pixels may exceed the white level. They are clipped.
_MAX_OUTLIER_FRACTION = 0.001
_MIN_OUTLIER_LIMIT = 3  # the samples of one RGB pixel


@dataclass(frozen=True)
class DeepImage:
    """An image with more than 8 bits per sample.

    Attributes:
        samples: Integers [height, width, channels]: gray, gray and alpha, RGB or RGBA.
        white_level: The sample value of full intensity, or None if the source does not state it.
        is_inverted: Whether 0 is white, as in a WhiteIsZero TIFF file.

    Raises:
        ImageError: A sample is not an integer in [0, MAX_SAMPLE_VALUE].
    """

    samples: NDArray[np.integer]
    white_level: int | None = None
    is_inverted: bool = False

    def __post_init__(self) -> None:
        dtype = self.samples.dtype
        if dtype.kind not in "iu":
            raise ImageError("its pixels are floats, whose range is ambiguous. Save it with 8 or 16 bits.")
        if dtype != np.uint16 and (self.samples.min() < 0 or self.samples.max() > MAX_SAMPLE_VALUE):
            raise ImageError("its values do not fit 16 unsigned bits, so their range is ambiguous. Scale to 0–255.")

    def compute_min_bit_depth(self) -> int:
        """Return the smallest common sensor bit depth that holds the samples, except for hot pixels."""
        return next(bit_depth for bit_depth in _SENSOR_BIT_DEPTHS if self._fits_bit_depth(bit_depth))

    def convert_to_uint8(self, bit_depth: int | None) -> tuple[NDArray[np.uint8], int | None]:
        """Scale the samples to [0, 255].

        Args:
            bit_depth: The number of significant bits. It is ignored if the source states its white level.

        Returns:
            uint8 [height, width, channels], and the bit depth that was applied, or None if the source states it.

        Raises:
            ImageError: The bit depth is ambiguous, or the samples do not fit `bit_depth`.
        """
        if self.white_level:
            return self._scale_samples(self.white_level), None
        if bit_depth is None:
            self._check_full_range()
            bit_depth = MAX_BIT_DEPTH
        elif not self._fits_bit_depth(bit_depth):
            raise ImageError(
                f"its samples reach {self._color_samples.max()}, which exceeds the bit depth of {bit_depth} that "
                "`bit_depth=` or the model states. Use the bit depth of its source, or scale it to 8 bits."
            )
        return self._scale_samples(2**bit_depth - 1), int(bit_depth)

    @property
    def _color_channel_count(self) -> int:
        return 3 if self.samples.shape[2] >= 3 else 1

    @property
    def _color_samples(self) -> NDArray[np.integer]:
        return self.samples[..., : self._color_channel_count]

    def _fits_bit_depth(self, bit_depth: int) -> bool:
        samples = self._color_samples
        # Cameras mark invalid pixels with the container's maximum, at any bit depth.
        outlier_count = np.count_nonzero((samples > 2**bit_depth - 1) & (samples < MAX_SAMPLE_VALUE))
        return bool(outlier_count <= max(_MIN_OUTLIER_LIMIT, _MAX_OUTLIER_FRACTION * samples.size))

    def _check_full_range(self) -> None:
        """Raise ImageError unless the samples fit no smaller bit depth, or are 8-bit values widened to 16 bits."""
        min_bit_depth = self.compute_min_bit_depth()
        if min_bit_depth < MAX_BIT_DEPTH and (self._color_samples % _UINT8_TO_UINT16_FACTOR).any():
            raise ImageError(
                f"its bit depth is ambiguous: its 16-bit samples fit {min_bit_depth} bits, and neither the image nor "
                f"the model states how many are significant. Pass the source's bit depth, from `bit_depth="
                f"{min_bit_depth}` to `bit_depth={MAX_BIT_DEPTH}`."
            )

    def _scale_samples(self, white_level: int) -> NDArray[np.uint8]:
        levels = np.arange(MAX_SAMPLE_VALUE + 1).clip(max=white_level)
        lookup_table = np.rint(levels * (255 / white_level)).astype(np.uint8)
        pixels = lookup_table[self.samples]
        if self.is_inverted:
            color_pixels = pixels[..., : self._color_channel_count]
            np.subtract(255, color_pixels, out=color_pixels)
        return pixels
