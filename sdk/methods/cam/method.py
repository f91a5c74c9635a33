"""CAM as an `ExplanationMethod`: one forward pass gives the prediction and the map of the top class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.errors import InvalidArgumentError, ModelError
from sdk.kernels.resize import Crop
from sdk.methods.base import EmptySettings, Explanation, MasksLike, describe_target
from sdk.methods.cam.explanation import CamExplanation
from sdk.methods.context import ModelContext
from sdk.models.card import CLASS_MAP_OUTPUT_NAMES, FEATURES_NAME
from sdk.preprocessing.view import create_view

_OUTPUT_NAMES = ("logits", *CLASS_MAP_OUTPUT_NAMES)


class CamMethod:
    """Implements `ExplanationMethod` for a model file that has a class activation map.

    Raises:
        InvalidArgumentError: If the model has no such map.
    """

    name = CamExplanation.method
    is_single_pass = True
    min_decoded_edge_length = 0

    def __init__(self, context: ModelContext, settings: EmptySettings) -> None:
        if CLASS_MAP_OUTPUT_NAMES[0] not in context.runtime.output_names:
            raise InvalidArgumentError(_describe_missing_map(context))
        self._context = context
        self.settings = settings

    @property
    def max_batch_size(self) -> int:
        return self._context.runtime.max_batch_size

    @property
    def worker_count(self) -> int:
        return self._context.runtime.worker_count

    def describe_settings(self, target_index: int | None) -> dict[str, Any]:
        return describe_target(self._context.card, target_index)

    def warmup(self, crop: Crop) -> None:
        for batch_size in {1, self.max_batch_size}:
            self.explain([crop] * batch_size, None)

    def explain(self, crops: list[Crop], target_index: int | None, masks: MasksLike | None = None) -> list[Explanation]:
        if target_index is None or self._context.card.output == "binary":
            logits, maps, biases = self._context.run_model(crops, _OUTPUT_NAMES)
        else:
            logits, maps, biases = self._compute_target_maps(crops, target_index)
        return [
            self._build_explanation(crop, logits[row], maps[row], biases.item(row), target_index)
            for row, crop in enumerate(crops)
        ]

    def _compute_target_maps(self, crops: list[Crop], target_index: int) -> tuple[NDArray, NDArray, NDArray]:
        """Return the outputs that the graph would give if its top class were the target."""
        weight, bias = self._context.get_cached("cam_last_layer", self._load_last_layer)
        logits, top_maps, _, features = self._context.run_model(crops, (*_OUTPUT_NAMES, FEATURES_NAME))
        # Unlike a matrix product, einsum starts no BLAS threads, which would compete with the runtime's.
        maps = np.einsum("c,bcn->bn", weight[target_index] / features.shape[2], features)
        return logits, maps.reshape(top_maps.shape), np.full(len(crops), bias[target_index])

    def _load_last_layer(self) -> tuple[NDArray, NDArray]:
        arrays = self._context.read_companion()
        if "last_layer.weight" not in arrays:
            raise ModelError(
                'With `target=`, `method="cam"` reads the last layer from the model\'s .companion file, which is '
                "missing. Copy it beside the model file."
            )
        return arrays["last_layer.weight"], arrays["last_layer.bias"]

    def _build_explanation(
        self, crop: Crop, logits: NDArray, cells: NDArray, bias: float, target_index: int | None
    ) -> CamExplanation:
        card = self._context.card
        scores = card.compute_scores(logits)
        is_binary = card.output == "binary"
        top_index = int((scores if is_binary else logits).argmax())  # saturated sigmoid scores can be equal
        class_index = top_index if target_index is None else target_index
        sign = -1 if is_binary and class_index == 0 else 1  # the single logit is that of the second label
        return CamExplanation(
            label=card.labels[class_index],
            score=scores.item(class_index),
            predicted=card.labels[top_index],
            logits=logits.copy(),
            view=create_view(crop),
            fingerprint=card.fingerprint,
            precision=card.precision,
            settings=describe_target(card, target_index),
            logit=sign * logits.item(0 if is_binary else class_index),
            bias=sign * bias,
            cells=sign * cells,
        )


def _describe_missing_map(context: ModelContext) -> str:
    if context.card.side:
        return 'A SIDE model has no class activation map, because its evidence is exact already. Use `method="side"`.'
    if "card" not in context.runtime.output_names:
        return '`method="cam"` needs a model file, not a PyTorch module. Write one with `export.to_onnx`.'
    return (
        "This model file has no class activation map. Export adds one, since release 0.3.0, only where a linear layer "
        "directly follows global average pooling: not after a class token, a normalization or a hidden layer, or in a "
        'source that is quantized already. Export it again if it is older, or use `method="eeac"`.'
    )
