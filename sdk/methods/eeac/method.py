"""EEAC as an `ExplanationMethod`: find concepts, define the game, fit a surrogate and estimate Shapley values."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.errors import ModelError
from sdk.imaging.geometry import Preprocessing
from sdk.kernels.resize import Crop
from sdk.methods.base import Explanation, MasksLike, describe_target
from sdk.methods.context import ModelContext
from sdk.methods.eeac.concepts import (
    MAX_CONCEPTS,
    Concept,
    ConceptMasks,
    convert_partition,
    resize_masks,
)
from sdk.methods.eeac.estimators.layout import ConceptLayout
from sdk.methods.eeac.estimators.paper_surrogates import estimate_with_paper_surrogate, sample_surrogate_coalitions
from sdk.methods.eeac.estimators.shapley_values import ShapleyValues, estimate_shapley_values
from sdk.methods.eeac.explanation import ConceptExplanation
from sdk.methods.eeac.game import Game
from sdk.methods.eeac.segmentation.coverage import partition_image
from sdk.methods.eeac.segmentation.grid import generate_overlapping_masks
from sdk.methods.eeac.segmentation.salient_points import SALIENCY_EDGE_LENGTH, find_salient_points
from sdk.methods.eeac.segmentation.segmenter import Segmenter, get_default_segmenter_directory
from sdk.methods.eeac.settings import EEAC
from sdk.methods.eeac.user_masks import read_user_masks
from sdk.preprocessing.inputs import create_input_feed, remove_padding
from sdk.preprocessing.view import create_view
from sdk.runtimes.base import materialize_on_host

_SINGLE_CONCEPT_NOTE = "The image is blank or shows no separate things, so the whole of it is the one concept."
# The budget is below 2 ** concepts, so that the warm-up runs the estimator and not the exact enumeration.
_WARMUP_CONCEPT_COUNT = 8
_WARMUP_BUDGET = 64

LinearLayer = tuple[NDArray, NDArray]
"""The weight [classes, features] and the bias [classes]."""


class EeacMethod:
    """Implements `ExplanationMethod` for any classifier."""

    name = ConceptExplanation.method
    is_single_pass = False
    # The coalitions of one image already fill the runtime's batches and cores.
    max_batch_size = 1
    worker_count = 1
    min_decoded_edge_length = 1024  # the input size of Segment Anything

    def __init__(self, context: ModelContext, settings: EEAC) -> None:
        self._context = context
        self.settings = settings

    def describe_settings(self, target_index: int | None, uses_segmenter: bool = True) -> dict[str, Any]:
        """Return the settings as records store them: the segmenter by name and fingerprint, and not by path."""
        settings = self.settings
        description = asdict(settings)
        description["budget"] = None if settings.budget is None else int(settings.budget)
        description["seed"] = int(settings.seed)
        description["segmenter"] = None
        if uses_segmenter:
            card = self.open_segmenter().card
            description["segmenter"] = {"name": card.name, "fingerprint": card.fingerprint}
        # A run resumes only if its settings are equal, and the records of release 0.2.0 lack this key.
        if settings.permutations is None:
            del description["permutations"]
        else:
            description["permutations"] = int(settings.permutations)
        return description | describe_target(self._context.card, target_index)

    def warmup(self, crop: Crop) -> None:
        settings = replace(self.settings, budget=_WARMUP_BUDGET, surrogate="gp", prompts="coverage", permutations=None)
        method = EeacMethod(self._context, settings)
        # Users who supply their own masks may have no segmenter.
        if settings.segmenter or get_default_segmenter_directory().exists():
            size = self._context.card.preprocessing.size
            method._segment_image(remove_padding(crop, size)[0], size, is_blank=False)
        stripes = np.indices(crop.frame.size[::-1])[1] % _WARMUP_CONCEPT_COUNT
        method.explain([crop], None, stripes)

    def explain(self, crops: list[Crop], target_index: int | None, masks: MasksLike | None = None) -> list[Explanation]:
        return [self._explain_crop(crop, target_index, masks) for crop in crops]

    def create_game(self, crop: Crop, target_index: int | None, masks: MasksLike | None) -> Game:
        """Create the game whose players are `masks`, or the segmenter's concepts if `masks` is None."""
        card = self._context.card
        pixels = _resize_crop(crop, card.preprocessing)
        crop, content = remove_padding(crop, card.preprocessing.size)
        size = pixels[content].shape[:2]
        if masks is None:
            concept_masks = self._segment_image(crop, size, _is_blank(pixels[content]))
        else:
            concept_masks = read_user_masks(masks, crop.frame.size, crop.region, size)
        return Game(self._context.runtime, card, pixels, concept_masks, self.settings.fill, target_index, content)

    def open_segmenter(self) -> Segmenter:
        """Return the segmenter that the settings select. It is loaded once per `Explainer`."""
        context = self._context
        directory = Path(self.settings.segmenter or get_default_segmenter_directory())
        return context.open_resource(
            (Segmenter, directory), lambda: Segmenter(directory, context.auxiliary_device, context.threads)
        )

    def read_last_layer(self) -> LinearLayer:
        """Return the classifier's last linear layer, which the paper's surrogates reuse.

        Raises:
            ModelError: If the model has no such layer, or its companion file is missing.
        """
        return self._context.get_cached("last_layer", self._load_last_layer)

    def _load_last_layer(self) -> LinearLayer:
        if side := self._context.card.side:
            weights = np.zeros((len(side.sheet), side.prototypes), np.float32)
            for class_index, entries in enumerate(side.sheet):
                for prototype, weight in entries:
                    weights[class_index, prototype] = weight
            return weights, np.full(len(weights), side.bias, np.float32)
        arrays = self._context.read_companion()
        if "last_layer.weight" not in arrays:
            raise ModelError(
                f'`surrogate="{self.settings.surrogate}"` reuses the classifier\'s last linear layer. This model has '
                "none, or its .companion file is not beside it. Copy that file, or use the default surrogate."
            )
        return arrays["last_layer.weight"], arrays["last_layer.bias"]

    def _explain_crop(self, crop: Crop, target_index: int | None, masks: MasksLike | None) -> ConceptExplanation:
        card = self._context.card
        # The layer is read first, so that a missing one is reported before any long computation.
        last_layer = None if self.settings.surrogate == "gp" else self.read_last_layer()
        game = self.create_game(crop, target_index, masks)
        estimate = self._estimate_values(game, last_layer)

        view = create_view(remove_padding(crop, card.preprocessing.size)[0])
        concepts = []
        for index, area in enumerate(game.concepts.areas.tolist()):
            error = None if last_layer else estimate.errors.item(index)  # the paper's surrogates give no interval
            box = game.concepts.compute_box(index, view.region)
            concepts.append(Concept(index, estimate.values.item(index), error, area, box, game.concepts, view))
        return ConceptExplanation(
            label=card.labels[game.target],
            score=game.score,
            predicted=card.labels[game.predicted],
            logits=game.logits,
            view=view,
            fingerprint=card.fingerprint,
            precision=card.precision,
            settings=self.describe_settings(target_index, uses_segmenter=masks is None),
            baseline=estimate.baseline,
            concepts=sorted(concepts, key=lambda concept: -concept.value),
            calls=game.calls,
            note=_SINGLE_CONCEPT_NOTE if masks is None and len(concepts) == 1 else None,
        )

    def _segment_image(self, crop: Crop, size: tuple[int, int], is_blank: bool) -> ConceptMasks:
        segmenter = self.open_segmenter()
        if is_blank:
            return ConceptMasks.from_masks([np.ones(size, bool)])
        prompter = segmenter.encode_image(crop)
        if self.settings.prompts == "coverage":
            thumbnail = _resize_crop(crop, Preprocessing((SALIENCY_EDGE_LENGTH, SALIENCY_EDGE_LENGTH)))
            return convert_partition(partition_image(prompter, find_salient_points(thumbnail)), size)
        # One concept is reserved for the pixels that no mask covers.
        grid_masks = generate_overlapping_masks(prompter, MAX_CONCEPTS - 1)
        masks = [coverage > 127 for coverage in resize_masks(grid_masks, size)]
        uncovered = ~np.any([np.zeros(size, bool), *masks], 0)
        return ConceptMasks.from_masks(mask for mask in (*masks, uncovered) if mask.any())

    def _estimate_values(self, game: Game, last_layer: LinearLayer | None) -> ShapleyValues:
        """Estimate every concept's value. Empty masks get zero, and identical masks get equal values."""
        values = np.zeros(len(game.concepts))
        errors = np.zeros(len(game.concepts))
        player_indices = np.flatnonzero(game.concepts.areas)
        if not len(player_indices):
            return ShapleyValues(values, errors, game.calls, game.score)
        estimate = self._run_estimator(game, player_indices, last_layer)
        values[player_indices] = estimate.values
        errors[player_indices] = estimate.errors
        _, group_indices = np.unique(game.concepts.membership_matrix, axis=0, return_inverse=True)
        values = _average_within_groups(values, group_indices.ravel())
        errors = _average_within_groups(errors, group_indices.ravel())
        return ShapleyValues(values, errors, game.calls, estimate.baseline)

    def _run_estimator(
        self, game: Game, player_indices: NDArray[np.intp], last_layer: LinearLayer | None
    ) -> ShapleyValues:
        """Estimate the values of the concepts in `player_indices`, with all other concepts visible."""
        settings = self.settings
        device_index = self._context.runtime.device_index

        def expand_coalitions(coalitions: NDArray[np.bool_]) -> NDArray[np.bool_]:
            expanded = np.ones((len(coalitions), len(game.concepts)), bool)
            expanded[:, player_indices] = coalitions
            return expanded

        if settings.surrogate == "gp":
            layout = ConceptLayout.from_concepts(game.concepts).select_concepts(player_indices)
            return estimate_shapley_values(
                lambda coalitions: game(expand_coalitions(coalitions)),
                layout,
                settings.budget,
                settings.seed,
                gpu=device_index,
            )
        assert last_layer
        rng = np.random.default_rng(settings.seed)
        coalitions = sample_surrogate_coalitions(len(player_indices), settings.budget, rng)
        scores = game.compute_scores(expand_coalitions(coalitions))
        return estimate_with_paper_surrogate(
            settings.surrogate,
            game,
            coalitions,
            scores,
            last_layer,
            rng,
            settings.seed,
            device_index,
            permutation_count=settings.permutations,
        )


def _resize_crop(crop: Crop, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    return materialize_on_host(create_input_feed([crop], preprocessing))[0]


def _is_blank(pixels: NDArray[np.uint8]) -> bool:
    """Return whether all pixels of a [height, width, 3] image have the same color."""
    return not np.ptp(pixels, axis=0).any() and not np.ptp(pixels[0], axis=0).any()


def _average_within_groups(values: NDArray[np.float64], group_indices: NDArray[np.intp]) -> NDArray[np.float64]:
    return (np.bincount(group_indices, values) / np.bincount(group_indices))[group_indices]
