"""An external classifier, with the metadata that its model does not provide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sdk.errors import InvalidArgumentError, ModelError
from sdk.imaging.geometry import Interpolation, Preprocessing, ResizeMode, Rounding
from sdk.models.card import Card, OutputType
from sdk.models.fingerprints import compute_classifier_fingerprint
from sdk.models.labels import LabelsLike, build_card_labels

PROBE_COUNT = 3
_PROBABILITY_SUM_TOLERANCE = 1e-3
_MAX_STATISTIC = 2  # a larger mean or standard deviation cannot be one of pixels in [0, 1]


@dataclass(frozen=True)
class Normalisation:
    """The conversion of pixels to a network's input: (pixel / 255 − mean) / std.

    Attributes:
        mean: One value, or three in the network's channel order. The default is ImageNet's.
        std: One positive value, or three in the network's channel order. The default is ImageNet's.
        bgr: Whether the network's channel order is BGR.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False

    def __post_init__(self) -> None:
        if len(self.mean) not in (1, 3):
            raise InvalidArgumentError(f"`mean=` must be one number or three, got {self.mean}.")
        if len(self.std) not in (1, 3) or not all(deviation > 0 for deviation in self.std):
            raise InvalidArgumentError(f"`std=` must be one number or three, each above 0, got {self.std}.")


@dataclass(frozen=True)
class Classifier:
    """A classifier and the metadata needed to run it.

    A field that is None is read from the model if the model states it, as timm and Hugging Face models do. It is
    never guessed.

    Attributes:
        model: A PyTorch module. For export, also an ONNX file or a model's name.
        labels: The class names: a sequence, a mapping between indices and names, a `.json` file with either, or a
            UTF-8 text file with one on each line. By default, the class indices.
        size: The height and width of the input, or one number for a square.
        resize: The length of the shorter edge, or the height and width, before a center crop. "stretch" resizes the
            whole image to `size`.
        interpolation: "bilinear" (the default), "bicubic", "nearest" or "lanczos".
        mean: The normalization mean, for pixels in [0, 1]: one value, or three in the network's channel order.
        std: The normalization standard deviation, in the same form.
        bgr: Whether the network's channel order is BGR.
        output: "softmax" if the classes are mutually exclusive, otherwise "sigmoid". Not needed for a single output.
        probabilities: Whether the model applies that function itself.
        output_name: Which of several outputs holds the class scores: the name of an ONNX output, or a key, an
            attribute or an index of a module's result.
        resize_mode: How an image is resized to a `resize` of height and width: "exact" (the default), or at its own
            aspect ratio so that it "cover"s that size, or so that the size "contain"s it.
        pad_color: The RGB color, 0 to 255, of the part of the input that the image does not fill. With "contain",
            the default is black.
        rounding: How a crop's offset becomes whole pixels: "nearest" as in torchvision (the default), or "floor" as
            in transformers.
        bit_depth: The significant bits of 16-bit images that do not state them, for calibration and for explaining.
    """

    model: Any
    labels: LabelsLike | None = None
    size: Any = None
    resize: int | tuple[int, int] | Literal["stretch"] | None = None
    interpolation: Interpolation | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    bgr: bool | None = None
    output: Literal["softmax", "sigmoid"] | None = None
    probabilities: bool | None = None
    output_name: str | int | None = None
    resize_mode: ResizeMode | None = None
    pad_color: Sequence[int] | None = None
    rounding: Rounding | None = None
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            size = _convert_edge_lengths("size", self.size)
            object.__setattr__(self, "size", (size, size) if isinstance(size, int) else size)
        if self.resize is not None and not np.array_equal(self.resize, "stretch"):
            object.__setattr__(self, "resize", _convert_edge_lengths("resize", self.resize))
        for name in ("mean", "std"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _convert_statistics(name, value))
        if self.output not in (None, "softmax", "sigmoid"):
            raise InvalidArgumentError(f'`output=` must be "softmax" or "sigmoid", got {self.output!r}.')

    @property
    def states_preprocessing(self) -> bool:
        """Whether `size`, `resize`, `mean` and `std` are all set."""
        return None not in (self.size, self.resize, self.mean, self.std)

    def with_defaults(self, **defaults: Any) -> "Classifier":
        """Return a copy in which each field that is None takes its value from `defaults`."""
        unset_names = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: defaults.get(name) for name in unset_names})

    def get_preprocessing(self) -> tuple[Preprocessing, Normalisation]:
        """Return the geometry and the normalization of the input.

        Raises:
            InvalidArgumentError: `size`, `resize`, `mean` or `std` is unknown or invalid.
        """
        if self.size is None or self.resize is None or self.mean is None or self.std is None:
            missing = [name for name in ("size", "resize", "mean", "std") if getattr(self, name) is None]
            raise InvalidArgumentError(
                f"Preprocessing is never guessed, and this model does not state its {', '.join(missing)}. Pass the "
                "values that it was trained with, to sdk.Classifier or to `sidelight export`. For ImageNet they are "
                "usually `size=(224, 224)` `resize=256` `mean=(0.485, 0.456, 0.406)` `std=(0.229, 0.224, 0.225)`."
            )
        resize = None if self.resize == "stretch" else self.resize
        pad_color = (0, 0, 0) if self.pad_color is None and self.resize_mode == "contain" else self.pad_color
        preprocessing = Preprocessing(
            self.size,
            resize,
            self.interpolation or "bilinear",
            resize_mode=self.resize_mode or "exact",
            pad_color=None if pad_color is None else tuple(np.ravel(pad_color).tolist()),
            rounding=self.rounding or "nearest",
            bit_depth=self.bit_depth,
        )
        mean = _convert_statistics("mean", self.mean)
        std = _convert_statistics("std", self.std)
        normalization = Normalisation(mean, std, bool(self.bgr))
        if max(*mean, *std) > _MAX_STATISTIC:
            raise InvalidArgumentError(
                f"`mean=` and `std=` apply to pixels in [0, 1], but they are {mean} and {std}. If they are for "
                "pixels from 0 to 255, divide both by 255."
            )
        return preprocessing, normalization

    def build_card(self, probe_outputs: NDArray, weights_hash: str) -> tuple[Card, bool]:
        """Build the classifier's card.

        Args:
            probe_outputs: The model's outputs for `generate_probe_images`, [PROBE_COUNT, outputs].
            weights_hash: The hash of the model's weights.

        Returns:
            The card, and whether the model returns probabilities instead of logits.

        Raises:
            ModelError: `probe_outputs` has another shape, or is not finite.
            InvalidArgumentError: The metadata is incomplete, or contradicts `probe_outputs`.
        """
        if probe_outputs.ndim != 2 or len(probe_outputs) != PROBE_COUNT:
            raise ModelError(
                f"For {PROBE_COUNT} images the classifier returns shape {probe_outputs.shape}, "
                f"not [{PROBE_COUNT}, classes]."
            )
        check_finite(probe_outputs)
        _check_not_embedding(probe_outputs)
        returns_probabilities = self._detect_probabilities(probe_outputs)
        output_type = self._detect_output_type(probe_outputs)
        labels = build_card_labels(self.labels, probe_outputs.shape[1])
        preprocessing, normalization = self.get_preprocessing()
        fingerprint = compute_classifier_fingerprint(
            weights_hash,
            labels,
            preprocessing,
            output_type,
            mean=normalization.mean,
            std=normalization.std,
            bgr=normalization.bgr,
        )
        return Card(labels, preprocessing, output_type, fingerprint), returns_probabilities

    def _detect_probabilities(self, outputs: NDArray) -> bool:
        if self.probabilities is not None:
            if self.probabilities and not _is_in_unit_interval(outputs):
                raise InvalidArgumentError(
                    f"The classifier's outputs range from {outputs.min():.3g} to {outputs.max():.3g}, so they are "
                    "not probabilities. Omit `probabilities=True`."
                )
            return bool(self.probabilities)
        if _is_distribution(outputs):
            return True
        if _is_in_unit_interval(outputs):
            raise InvalidArgumentError(
                "The classifier's outputs lie between 0 and 1, so they may be logits or probabilities. "
                "Pass `probabilities=True` or `probabilities=False`."
            )
        return False

    def _detect_output_type(self, outputs: NDArray) -> OutputType:
        if outputs.shape[1] == 1:
            return "binary"
        if self.output:
            return self.output
        if _is_distribution(outputs):
            return "softmax"
        raise InvalidArgumentError(
            'State how the logits become scores: `output="softmax"` if the classes are mutually exclusive, '
            'otherwise `output="sigmoid"`.'
        )


def _convert_edge_lengths(name: str, value: Any) -> int | tuple[int, int]:
    lengths = np.asarray(value)
    if lengths.dtype.kind not in "iu" or lengths.shape not in ((), (1,), (2,)):
        raise InvalidArgumentError(f"`{name}=` must be an integer, or the height and the width, got {value!r}.")
    return lengths.item() if lengths.size == 1 else (lengths.item(0), lengths.item(1))


def _convert_statistics(name: str, value: Any) -> tuple[float, ...]:
    """Return Python numbers. An int stays an int, because its text is hashed into the fingerprint."""
    numbers = np.ravel(np.array(value.tolist() if hasattr(value, "tolist") else value, object))
    values = tuple(number.item() if hasattr(number, "item") else number for number in numbers)
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in values):
        raise InvalidArgumentError(f"`{name}=` must be one finite number or three, got {value!r}.")
    return values


def _check_not_embedding(outputs: NDArray) -> None:
    has_unit_length = np.allclose(np.linalg.norm(outputs, axis=1), 1, atol=_PROBABILITY_SUM_TOLERANCE)
    if has_unit_length and outputs.shape[1] > 1 and (outputs < 0).any():
        raise ModelError(
            f"The model returns {outputs.shape[1]} values of unit length: an embedding, not class scores. "
            "Add a classifier to it."
        )


def _is_in_unit_interval(outputs: NDArray) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())


def _is_distribution(outputs: NDArray) -> bool:
    """Return whether each row is a probability distribution over two or more classes."""
    if outputs.shape[1] < 2 or not _is_in_unit_interval(outputs):
        return False
    return np.allclose(outputs.sum(1), 1, atol=_PROBABILITY_SUM_TOLERANCE)


def generate_probe_images(size: tuple[int, int]) -> NDArray[np.uint8]:
    """Generate a black image, seeded noise and a color gradient, to find out what a model returns.

    Args:
        size: The height and width.

    Returns:
        uint8 [PROBE_COUNT, height, width, 3] RGB.
    """
    images = np.zeros((PROBE_COUNT, *size, 3), np.uint8)
    images[1] = np.random.default_rng(0).integers(256, size=images.shape[1:])
    images[2] = np.linspace((255, 0, 60), (0, 200, 255), size[1])
    return images


def check_finite(outputs: NDArray) -> None:
    """Raise `ModelError` if a classifier's `outputs` contain NaN or infinity."""
    if not np.isfinite(outputs).all():
        raise ModelError(
            "The classifier returned NaN or infinity. Check its weights, and export it at a higher precision."
        )
