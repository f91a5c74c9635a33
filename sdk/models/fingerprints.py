"""Fingerprints, which identify a model's weights and the interpretation of its inputs and outputs.

Cards, companions and records store them, so the hashed text is a file format. It is the Python literal of a tuple.
Its class names and field names are written out here, and must not follow a rename in the code.
"""

from collections.abc import Mapping, Sequence

from sdk.core.hashing import hash_text
from sdk.imaging.geometry import Preprocessing

# Threshold, margin, names and offset. These are frozen values of the format, not the current defaults of training.
_UNHASHED_SIDE_SETTINGS: tuple[object, ...] = (0.5, None, {}, (0.0, 0.0))


def compute_classifier_fingerprint(
    weights_hash: str,
    labels: Sequence[str],
    preprocessing: Preprocessing,
    output: str,
    *,
    mean: Sequence[float],
    std: Sequence[float],
    bgr: bool,
) -> str:
    """Compute the fingerprint of a classifier that has no SIDE head.

    Args:
        weights_hash: The hash of the weights, before any conversion of precision.
        labels: The class names, in the order of the logits.
        preprocessing: The resize and crop that produce the input. Its `bit_depth` is hashed only if set.
        output: "softmax", "sigmoid" or "binary".
        mean: The normalization mean, in the network's channel order.
        std: The normalization standard deviation, in the network's channel order.
        bgr: Whether the network's channel order is BGR.

    Returns:
        32 hexadecimal digits.
    """
    preprocessing_text = (
        f"Preprocessing(size={preprocessing.size!r}, resize={preprocessing.resize!r}, "
        f"interpolation={preprocessing.interpolation!r}{_format_bit_depth(preprocessing.bit_depth)})"
    )
    # `rounding` is not hashed: it moves a crop by at most one pixel, and released fingerprints do not include it.
    if preprocessing.resize_mode != "exact" or preprocessing.pad_color is not None:
        preprocessing_text += f", {preprocessing.resize_mode!r}, {preprocessing.pad_color!r}"
    normalization_text = f"Normalisation(mean={tuple(mean)!r}, std={tuple(std)!r}, bgr={bgr!r})"
    return hash_text(f"({weights_hash!r}, {tuple(labels)!r}, ({preprocessing_text}, {normalization_text}), {output!r})")


def compute_side_fingerprint(
    backbone_hash: str,
    head_hash: str,
    labels: Sequence[str],
    size: tuple[int, int],
    *,
    threshold: float,
    margin: float | None,
    names: Mapping[int, str],
    offset: tuple[float, float],
    preprocessing: Preprocessing | None = None,
    label_thresholds: Sequence[float] | None = None,
) -> str:
    """Compute the fingerprint of a SIDE model.

    The keyword arguments change the results, so they change the fingerprint. At their defaults they are
    omitted, so that the model keeps the fingerprint that it has in a version 1 card.

    Args:
        backbone_hash: The hash of the backbone's `state_dict`.
        head_hash: The hash of the head's `state_dict`.
        labels: The class names, in the order of the logits.
        size: The height and width of the input.
        threshold: The score above which a class is activated.
        margin: The maximum distance of an activated class's logit from the top logit.
        names: User-assigned names by prototype index. Their order is hashed too.
        offset: The (x, y) shift of the receptive field, in cells.
        preprocessing: The resize, crop and bit depth. It is hashed unless it only stretches the image to `size`.
        label_thresholds: The threshold of each label of a multi-label model.

    Returns:
        32 hexadecimal digits.
    """
    text = f"{backbone_hash!r}, {head_hash!r}, {tuple(labels)!r}, {size!r}"
    if (threshold, margin, names, offset) != _UNHASHED_SIDE_SETTINGS:
        text += f", {{'threshold': {threshold!r}, 'margin': {margin!r}}}, {dict(names)!r}, {offset!r}"
    if preprocessing is not None and preprocessing != Preprocessing(size):
        geometry = (
            preprocessing.resize,
            preprocessing.interpolation,
            preprocessing.resize_mode,
            preprocessing.pad_color,
        )
        text += f", {geometry!r}{_format_bit_depth(preprocessing.bit_depth)}"
    if label_thresholds is not None:
        text += f", label_thresholds={tuple(label_thresholds)!r}"
    return hash_text(f"({text})")


def _format_bit_depth(bit_depth: int | None) -> str:
    return "" if bit_depth is None else f", bit_depth={bit_depth}"
