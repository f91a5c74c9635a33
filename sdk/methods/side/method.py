"""SIDE as an `ExplanationMethod`: one forward pass gives the prediction and its evidence."""

from contextlib import suppress
from typing import Any

from sdk.errors import InvalidArgumentError
from sdk.kernels.resize import Crop
from sdk.methods.base import EmptySettings, Explanation, MasksLike, describe_target
from sdk.methods.context import ModelContext
from sdk.methods.side.explanation import SideExplanation
from sdk.methods.side.outputs import MapsNotFetchedError, build_side_explanation
from sdk.preprocessing.view import create_view

# A model file has those that its head and its release provide.
_SMALL_OUTPUT_NAMES = ("logits", "prototypes", "boxes", "status", "novelty", "peaks", "places")
_TOP_MAP_NAMES = ("top_classes", "top_maps")
_ALL_MAP_NAMES = ("maps",)


class SideMethod:
    """Implements `ExplanationMethod` for a model that has a SIDE head.

    Raises:
        InvalidArgumentError: If the model has no SIDE head.
    """

    name = SideExplanation.method
    is_single_pass = True
    min_decoded_edge_length = 0

    def __init__(self, context: ModelContext, settings: EmptySettings) -> None:
        if context.card.side is None:
            raise InvalidArgumentError(
                'This model has no SIDE head. Use `method="eeac"`, or train a head with `sidelight train`.'
            )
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
        # Only the leading classes' maps are copied from the device, unless the explanation needs others.
        if target_index is None:
            with suppress(MapsNotFetchedError):
                return self._explain_with_maps(crops, None, _TOP_MAP_NAMES)
        return self._explain_with_maps(crops, target_index, _ALL_MAP_NAMES)

    def _explain_with_maps(
        self, crops: list[Crop], target_index: int | None, map_names: tuple[str, ...]
    ) -> list[Explanation]:
        context = self._context
        names = [name for name in (*_SMALL_OUTPUT_NAMES, *map_names) if name in context.runtime.output_names]
        batch_outputs = context.run_model(crops, names)
        explanations: list[Explanation] = []
        for row, crop in enumerate(crops):
            outputs = {name: values[row] for name, values in zip(names, batch_outputs, strict=True)}
            view = create_view(crop)
            explanations.append(build_side_explanation(context.card, context.gallery, view, outputs, target_index))
        return explanations
