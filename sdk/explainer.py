"""`Explainer`, the entry point of the SDK: it resolves the method, batches the images and delegates."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, overload

import numpy as np
from numpy.typing import NDArray

from sdk.core import gpu
from sdk.core.concurrency import iterate_batches, raise_yielded_errors
from sdk.core.dependencies import import_optional
from sdk.core.files import PathLike
from sdk.errors import ImageError, InvalidArgumentError
from sdk.imaging.decoding import ColorFormat, ImageLike, read_image
from sdk.imaging.detections import BoxesLike, convert_to_detections
from sdk.imaging.geometry import Preprocessing
from sdk.kernels.resize import Crop, reserve_scratch_buffers
from sdk.methods.base import Explanation, ExplanationMethod, MasksLike
from sdk.methods.batching import map_image_batches
from sdk.methods.context import ModelContext
from sdk.methods.eeac.settings import EEAC
from sdk.methods.records import RECORD_VERSION, Provenance, convert_to_dict
from sdk.methods.registry import AnyExplanation, MethodSpec, create_method
from sdk.models.card import Card, decode_card
from sdk.models.classifier import Classifier, generate_probe_images
from sdk.models.companion import get_companion_path, read_companion
from sdk.models.gallery import Gallery
from sdk.preprocessing.inputs import compute_crop, read_crop
from sdk.preprocessing.view import clip_box_to_frame
from sdk.runtimes.base import DEFAULT_CONCURRENCY, Runtime
from sdk.runtimes.selection import load_model, read_card_tensor, select_companion_device

if TYPE_CHECKING:
    from sdk.methods.cam.explanation import CamExplanation
    from sdk.methods.eeac.explanation import ConceptExplanation
    from sdk.methods.eeac.game import Game
    from sdk.methods.eeac.method import EeacMethod
    from sdk.methods.side.explanation import SideExplanation

logger = logging.getLogger("sidelight")

Target = str | int | None
"""A label, a class index, or None for the top class."""
_EeacSpec = Literal["eeac"] | EEAC
_Images = Iterable[ImageLike]


class Explainer:
    """Explains the predictions of one model.

    An explainer is thread-safe, and it pickles as its arguments. Use it as a context manager, or call `close`, to
    release its memory at a known time.

    Args:
        model: A model file, a timm or Hugging Face module, or any PyTorch module wrapped in `Classifier`.
        device: "auto", "cpu" or "cuda:N".
        threads: The maximum number of threads of a CPU runtime.
        runtime: The name of the runtime that runs a model file. By default, `device` determines it.
        bit_depth: The `bit_depth` of every call, as in `explain`.

    Attributes:
        card: The model's labels, preprocessing and SIDE head.
        gallery: The training patches of each prototype.

    Raises:
        InvalidArgumentError: If `threads` or `runtime` is invalid.
        ModelError: If the model is missing or corrupt, or has no card.
        DeviceError: If the device is not available.
    """

    def __init__(
        self,
        model: PathLike | Classifier | Any,
        device: str = "auto",
        threads: int | None = None,
        runtime: str | None = None,
        bit_depth: int | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise InvalidArgumentError(f"threads must be a positive integer, got {threads!r}.")
        if isinstance(model, str | os.PathLike):
            self._context = _load_model_file(Path(model), device, threads, runtime)
            model = Path(model).absolute()  # another process may have another working directory
        else:
            self._context = _wrap_module(model, device, threads, runtime)
        self._arguments = (model, device, threads, runtime)
        self.card = self._context.card
        self._set_bit_depth(bit_depth)
        self.gallery = self._context.gallery
        if self.runtime == "onnxruntime-cuda" and self.card.precision == "int8":
            logger.warning("ONNX Runtime emulates int8 on a GPU. Export with --precision fp16, or use TensorRT.")

    def __reduce__(self) -> tuple:
        return Explainer, (*self._arguments, self.card.preprocessing.bit_depth)

    def __enter__(self) -> Explainer:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the runtime and any segmenter. Existing explanations remain valid. A second call has no effect."""
        self._context.close()

    def with_bit_depth(self, bit_depth: int | None) -> Explainer:
        """Return an explainer that passes `bit_depth` to every call. It shares this one's model, and closes with it.

        Raises:
            InvalidArgumentError: If `bit_depth` is out of range, or differs from the model's.
        """
        explainer = object.__new__(type(self))  # `copy.copy` would load the model again, through `__reduce__`
        vars(explainer).update(vars(self))
        explainer._set_bit_depth(bit_depth)
        return explainer

    @property
    def model_path(self) -> Path | None:
        """The absolute path of the model file, or None for a PyTorch module."""
        model = self._arguments[0]
        return model if isinstance(model, Path) else None

    @property
    def runtime(self) -> str:
        """The name of the runtime that runs the model."""
        return self.backend.name

    @property
    def backend(self) -> Runtime:
        """The runtime that runs the model."""
        return self._context.runtime

    def resolve_method(self, method: MethodSpec = None) -> ExplanationMethod:
        """Return the method that a `method=` argument selects for this model.

        Args:
            method: "side", "eeac", "cam" or `EEAC` settings. The default is SIDE for a SIDE model, otherwise EEAC.

        Raises:
            InvalidArgumentError: If the method is unknown or does not support the model.
        """
        return create_method(self._context, method)

    def warmup(self, method: MethodSpec = None, *, callers: int = DEFAULT_CONCURRENCY) -> None:
        """Perform all one-time initialization now, so that the first explanation is as fast as later ones.

        Args:
            method: The method to prepare, as in `explain`.
            callers: The number of threads that will call the explainer concurrently.
        """
        resolved = self.resolve_method(method)
        image = generate_probe_images(self.card.preprocessing.size)[-1]
        self.backend.reserve(callers)
        if (device_index := self.backend.device_index) is not None:
            reserve_scratch_buffers(device_index, callers)
            with gpu.use_device(device_index):
                image = gpu.import_cupy().asarray(image)
        resolved.warmup(_read_crop(image, self.card.preprocessing, "rgb", resolved))

    @overload
    def explain(
        self,
        image: ImageLike,
        method: Literal["side"],
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
    ) -> SideExplanation: ...
    @overload
    def explain(
        self,
        image: ImageLike,
        method: Literal["cam"],
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
    ) -> CamExplanation: ...
    @overload
    def explain(
        self,
        image: ImageLike,
        method: _EeacSpec,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        masks: MasksLike | None = ...,
    ) -> ConceptExplanation: ...
    @overload
    def explain(
        self,
        image: ImageLike,
        method: None = None,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        masks: MasksLike,
    ) -> ConceptExplanation: ...
    @overload
    def explain(
        self,
        image: ImageLike,
        method: None = None,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        masks: None = ...,
    ) -> AnyExplanation: ...
    @overload
    def explain(
        self,
        image: ImageLike,
        method: MethodSpec = ...,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        masks: MasksLike | None = ...,
    ) -> Explanation: ...
    def explain(
        self,
        image: ImageLike,
        method: MethodSpec = None,
        *,
        target: Target = None,
        color: ColorFormat = "rgb",
        bit_depth: int | None = None,
        masks: MasksLike | None = None,
    ) -> Explanation:
        """Explain the model's prediction for one image.

        Args:
            image: A path, encoded bytes, a PIL image, or an array on the CPU or a GPU.
            method: "side", "eeac", "cam" or `EEAC` settings. The default is SIDE for a SIDE model if `masks` is
                None, otherwise EEAC.
            target: The label or index of the class to explain. The default is the top class.
            color: The pixel format of an array: "rgb", "bgr", "nv12", "nv12-bt709", "nv12-full" or "nv12-bt709-full".
            bit_depth: The number of significant bits of 16-bit samples, from 8 to 16, where neither the file nor the
                model states it.
            masks: Concepts that replace those of EEAC's segmenter: bool [count, height, width], an integer label map
                [height, width], a file that contains either, or the `concepts` of an earlier explanation.

        Returns:
            A `SideExplanation`, a `ConceptExplanation` or a `CamExplanation`, depending on the method.

        Raises:
            ImageError: If the image cannot be read.
            InvalidArgumentError: If `method`, `target` or `masks` is invalid.
        """
        resolved = create_method(self._context, method, has_masks=masks is not None)
        crop = _read_crop(image, self._get_preprocessing(bit_depth), color, resolved)
        return resolved.explain([crop], self._get_target_index(target), masks)[0]

    @overload
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: Literal["side"],
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> list[SideExplanation]: ...
    @overload
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: _EeacSpec,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> list[ConceptExplanation]: ...
    @overload
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: None = None,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> list[AnyExplanation]: ...
    @overload
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: MethodSpec,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> Sequence[Explanation]: ...
    @overload
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: None = None,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["yield"],
    ) -> list[AnyExplanation | ImageError]: ...
    @overload
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: MethodSpec = ...,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise", "yield"],
    ) -> Sequence[Explanation | ImageError]: ...
    def explain_regions(
        self,
        frame: ImageLike,
        boxes: BoxesLike,
        method: MethodSpec = None,
        *,
        target: Target = None,
        color: ColorFormat = "rgb",
        bit_depth: int | None = None,
        errors: Literal["raise", "yield"] = "raise",
    ) -> Sequence[Explanation | ImageError]:
        """Explain several regions of one frame, such as a detector's boxes, each as if it were a separate image.

        Args:
            frame: The whole image, which is decoded once.
            boxes: [count, 4], as (x0, y0, x1, y1) in pixels; supervision's `Detections`; or Ultralytics' result for
                one image. Each box is clipped to the frame.
            method: As in `explain`.
            target: As in `explain`.
            color: As in `explain`.
            bit_depth: As in `explain`.
            errors: With "yield", an invalid box has its `ImageError` in the list, and the others are explained.

        Returns:
            A list with one explanation for each box, in the frame's coordinates.

        Raises:
            ImageError: If the frame cannot be read, or `errors` is "raise" and a box is malformed, empty or outside
                the frame.
        """
        _check_error_mode(errors)
        preprocessing = self._get_preprocessing(bit_depth)
        decoded = read_image(frame, color, bit_depth=preprocessing.bit_depth)
        resolved = self.resolve_method(method)
        target_index = self._get_target_index(target)
        items: list[Crop | ImageError] = []
        for detection in convert_to_detections(boxes):
            try:
                items.append(compute_crop(decoded, preprocessing, clip_box_to_frame(decoded, detection.box)))
            except ImageError as error:
                if errors == "raise":
                    raise
                items.append(error)
        batches = iterate_batches((item for item in items if isinstance(item, Crop)), resolved.max_batch_size)
        explanations = (explanation for batch in batches for explanation in resolved.explain(batch, target_index))
        return [next(explanations) if isinstance(item, Crop) else item for item in items]

    @overload
    def explain_many(
        self,
        images: _Images,
        method: Literal["side"],
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> Iterator[SideExplanation]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: _EeacSpec,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> Iterator[ConceptExplanation]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: None = None,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> Iterator[AnyExplanation]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: MethodSpec,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise"] = ...,
    ) -> Iterator[Explanation]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: Literal["side"],
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["yield"],
    ) -> Iterator[SideExplanation | ImageError]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: _EeacSpec,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["yield"],
    ) -> Iterator[ConceptExplanation | ImageError]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: None = None,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["yield"],
    ) -> Iterator[AnyExplanation | ImageError]: ...
    @overload
    def explain_many(
        self,
        images: _Images,
        method: MethodSpec = ...,
        *,
        target: Target = ...,
        color: ColorFormat = ...,
        bit_depth: int | None = ...,
        errors: Literal["raise", "yield"],
    ) -> Iterator[Explanation | ImageError]: ...
    def explain_many(
        self,
        images: _Images,
        method: MethodSpec = None,
        *,
        target: Target = None,
        color: ColorFormat = "rgb",
        bit_depth: int | None = None,
        errors: Literal["raise", "yield"] = "raise",
    ) -> Iterator[Explanation | ImageError]:
        """Explain a stream of images lazily, in batches and in bounded memory.

        Args:
            images: Any iterable of images, which may be infinite.
            method: As in `explain`.
            target: As in `explain`.
            color: As in `explain`.
            bit_depth: As in `explain`.
            errors: With "yield", an unreadable image yields its `ImageError` and the stream continues.

        Returns:
            An iterator with one item for each image, in order.

        Raises:
            ImageError: During iteration, if an image cannot be read and `errors` is "raise".
            InvalidArgumentError: If `images` is a single image, or another argument is invalid.
        """
        _check_error_mode(errors)
        preprocessing = self._get_preprocessing(bit_depth)
        resolved = self.resolve_method(method)
        target_index = self._get_target_index(target)
        results = map_image_batches(
            images,
            decode=lambda image: _read_crop(image, preprocessing, color, resolved),
            process=lambda crops: resolved.explain(crops, target_index),
            batch_size=resolved.max_batch_size,
            worker_count=resolved.worker_count,
        )
        return results if errors == "yield" else raise_yielded_errors(results)

    def predict_scores(
        self, images: _Images, *, color: ColorFormat = "rgb", bit_depth: int | None = None
    ) -> Iterator[NDArray[np.float64]]:
        """Classify a stream of images lazily, without explaining them.

        Args:
            images: Any iterable of images.
            color: As in `explain`.
            bit_depth: As in `explain`.

        Returns:
            An iterator with each image's scores: float64 [labels], in [0, 1].

        Raises:
            ImageError: During iteration, if an image cannot be read.
        """
        preprocessing = self._get_preprocessing(bit_depth)
        results: Iterator[NDArray[np.float64] | ImageError] = map_image_batches(
            images,
            decode=lambda image: read_crop(image, preprocessing, color),
            process=lambda crops: self.card.compute_scores(self._context.run_model(crops, ["logits"])[0]),
            batch_size=self.backend.max_batch_size,
            worker_count=self.backend.worker_count,
        )
        return raise_yielded_errors(results)

    def get_provenance(self, method: MethodSpec = None, target: Target = None) -> dict[str, Any]:
        """Return the fields of `to_dict()` that identify the model and the settings, for arguments of `explain`."""
        resolved = self.resolve_method(method)
        provenance = Provenance(
            version=RECORD_VERSION,
            method=resolved.name,
            fingerprint=self.card.fingerprint,
            precision=self.card.precision,
            settings=resolved.describe_settings(self._get_target_index(target)),
        )
        return convert_to_dict(provenance)

    def game(
        self,
        image: ImageLike,
        settings: EEAC | None = None,
        *,
        target: Target = None,
        color: ColorFormat = "rgb",
        bit_depth: int | None = None,
        masks: MasksLike | None = None,
    ) -> Game:
        """Create EEAC's cooperative game for one image, for use with a custom estimator or metric.

        Args:
            image: As in `explain`.
            settings: Selects the segmenter, the prompts and the fill.
            target: As in `explain`.
            color: As in `explain`.
            bit_depth: As in `explain`.
            masks: As in `explain`.

        Returns:
            A callable that maps coalitions, bool [count, concepts], to the class's scores, float64 [count].
        """
        resolved = cast("EeacMethod", self.resolve_method(settings or EEAC()))
        crop = _read_crop(image, self._get_preprocessing(bit_depth), color, resolved)
        return resolved.create_game(crop, self._get_target_index(target), masks)

    def _get_target_index(self, target: Target) -> int | None:
        return None if target is None else self.card.get_class_index(target)

    def _get_preprocessing(self, bit_depth: int | None) -> Preprocessing:
        preprocessing = self.card.preprocessing
        if bit_depth is None or bit_depth == preprocessing.bit_depth:
            return preprocessing
        if preprocessing.bit_depth is not None:
            raise InvalidArgumentError(
                f"`bit_depth={bit_depth}` conflicts with the model's bit depth of {preprocessing.bit_depth}. Omit it, "
                "and scale images of another depth to 8 bits."
            )
        return replace(preprocessing, bit_depth=bit_depth)

    def _set_bit_depth(self, bit_depth: int | None) -> None:
        if bit_depth is not None:
            self.card = replace(self.card, preprocessing=self._get_preprocessing(bit_depth))


def _read_crop(image: ImageLike, preprocessing: Preprocessing, color: ColorFormat, method: ExplanationMethod) -> Crop:
    return read_crop(image, preprocessing, color, method.min_decoded_edge_length)


def _check_error_mode(errors: str) -> None:
    if errors not in ("raise", "yield"):
        raise InvalidArgumentError(f"errors must be 'raise' or 'yield', got {errors!r}.")


def _load_model_file(path: Path, device: str, threads: int | None, runtime_name: str | None) -> ModelContext:
    runtime = load_model(path, device, threads, runtime_name)
    card = decode_card(read_card_tensor(runtime, path), Card)
    companion_path = get_companion_path(path.absolute())
    return ModelContext(
        runtime=runtime,
        card=card,
        gallery=Gallery(companion_path, card.fingerprint),
        read_companion=functools.partial(read_companion, companion_path, card.fingerprint),
        auxiliary_device=device,
        threads=threads,
    )


def _wrap_module(model: Classifier | Any, device: str, threads: int | None, runtime_name: str | None) -> ModelContext:
    if runtime_name is not None:
        raise InvalidArgumentError(
            f'`runtime="{runtime_name}"` applies only to a model file. Omit it, or export the module first.'
        )
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    runtime = import_optional("sdk.runtimes.pytorch.runtime", "train").TorchRuntime(classifier, device)
    return ModelContext(
        runtime=runtime,
        card=runtime.card,
        gallery=Gallery(None, runtime.card.fingerprint),
        read_companion=runtime.last_layer,
        auxiliary_device=select_companion_device(runtime),
        threads=threads,
    )
