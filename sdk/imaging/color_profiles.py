"""Conversion to sRGB by an image's ICC profile."""

import functools
import io
import itertools

import numpy as np
from PIL import Image

_PROBE_LEVELS = range(0, 256, 17)
# Copies of the sRGB profile differ from LittleCMS's by their rounding.
_MAX_SRGB_DEVIATION = 1
_MODES_BY_COLOR_SPACE = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return an opaque image as RGB in the sRGB color space. An invalid profile is ignored, as viewers ignore it."""
    if icc_profile and (conversion := _build_srgb_transform(icc_profile)):
        mode, transform = conversion
        if (mode == "CMYK") == (image.mode == "CMYK") and (mode != "L" or _is_gray(image)):
            image = transform.point(image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_gray(image: Image.Image) -> bool:
    return image.mode == "L" or image.convert("L").convert("RGB").tobytes() == image.convert("RGB").tobytes()


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes) -> tuple[str, Image.ImagePointHandler] | None:
    """Return a profile's input mode and its transform, or None if it is invalid or does not change any color."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = _MODES_BY_COLOR_SPACE[profile.profile.xcolor_space.strip()]
        srgb_profile = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(profile, srgb_profile, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, KeyError, ImageCms.PyCMSError):
        return None
    colors = np.array([list(itertools.product(_PROBE_LEVELS, repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    deviation = np.asarray(transform.point(probe), int) - np.asarray(probe.convert("RGB"))
    return (mode, transform) if np.abs(deviation).max() > _MAX_SRGB_DEVIATION else None
