"""Conversion of HDR video (ITU-R BT.2100 PQ and HLG) to 8-bit SDR.

The signal becomes display light in units of HDR reference white, 203 cd/m² (BT.2408), and then BT.709 primaries. Light
up to the knee is unchanged, and brighter light is compressed into the remaining range. The curve is fixed, so a frame's
result does not depend on the other frames.
"""

import functools

import numpy as np
from numpy.typing import NDArray

PQ_TRANSFER = 16  # AVCOL_TRC_SMPTE2084
HLG_TRANSFER = 18  # AVCOL_TRC_ARIB_STD_B67

_REFERENCE_WHITE_NITS = 203
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_KNEE = 0.75
_MAX_SAMPLE_VALUE = 65_535
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(samples: NDArray[np.uint16], transfer: int, is_bt2020: bool) -> NDArray[np.uint8]:
    """Convert an HDR frame to sRGB.

    Args:
        samples: Full-range uint16 [height, width, 3] RGB.
        transfer: `PQ_TRANSFER` or `HLG_TRANSFER`.
        is_bt2020: Whether the primaries are BT.2020's instead of BT.709's.

    Returns:
        uint8 [height, width, 3] RGB.
    """
    light = _build_linearization_table(transfer)[samples]
    if transfer == HLG_TRANSFER:
        gain = (light @ _BT2020_LUMINANCE) ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
        light *= gain[..., None]
    if is_bt2020:
        light = (light @ _BT2020_TO_BT709.T).clip(min=0)
    # One factor for a pixel's three channels preserves its hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess = peak - _KNEE
    compressed_peak = _KNEE + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    light *= (compressed_peak / peak * _MAX_SAMPLE_VALUE)[..., None]
    return _build_srgb_table()[light.astype(np.uint16)]


@functools.cache
def _build_linearization_table(transfer: int) -> NDArray[np.float32]:
    """Return each sample's display light in units of reference white for PQ, or its scene light in [0, 1] for HLG."""
    signal = np.linspace(0, 1, _MAX_SAMPLE_VALUE + 1)
    if transfer == HLG_TRANSFER:
        a, b, c = 0.17883277, 0.28466892, 0.55991073  # the constants have their names in BT.2100
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12).astype(np.float32)
    m1, m2, c1, c2, c3 = 0.1593017578125, 78.84375, 0.8359375, 18.8515625, 18.6875
    power = signal ** (1 / m2)
    light = ((power - c1).clip(min=0) / (c2 - c3 * power)) ** (1 / m1)
    return (light * _PQ_PEAK_NITS / _REFERENCE_WHITE_NITS).astype(np.float32)


@functools.cache
def _build_srgb_table() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _MAX_SAMPLE_VALUE + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)
