"""Drift: whether recent images differ from a SIDE model's held-out images, in the direction of lower reliability.

Each signal's mean over a window is compared with its held-out mean by a one-sided z-test. With p and q the fractions of
each predicted class in the window and in the held-out images,

    expected mean = held-out mean + Σ_c (p_c − q_c) · effect_c
    its variance  = variance · (1 / effective window size + 1 / effective held-out count) + Σ_c (p_c − q_c)² · error_c²

where effect_c is how much class c differs from the others, and error_c is the standard error of that estimate. A change
of the class mix therefore moves the expectation, and widens the test, but is no alarm. A corruption moves
several signals a little, so the continuous ones are also tested jointly.
"""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.errors import InvalidArgumentError, ModelError
from sdk.explainer import Explainer
from sdk.methods.base import Explanation
from sdk.methods.side.explanation import SideExplanation
from sdk.models.card import Card
from sdk.models.held_out import SIGNALS, Signal, compute_evidence_fractions, compute_profile_distance

_ExplanationLike = Explanation | Mapping[str, Any]

DEFAULT_WINDOW_SIZE = 180
MIN_SAMPLE_COUNT = 30

# On a validation split of traffic signs, clean streams reached a z-score of 3.0 and a joint z-score of 1.9. A
# corruption that cost 12 to 17 points of accuracy reached a joint z-score of 2.2 to 5.1 within 200 images.
_Z_SCORE_THRESHOLD = 3.5
_JOINT_Z_SCORE_THRESHOLD = 2.4
_JOINT_SIGNALS: tuple[Signal, ...] = ("novelty", "evidence", "prototype_use")
_MIN_CONTRIBUTING_Z_SCORE = 1.3  # at the joint threshold, the largest of the three is at least 2.4 / √3
_MIN_EFFECT_SIZE = 0.2  # in standard deviations: with many images, a harmless difference is significant
# These two are assumed, because a few held-out images in each class cannot estimate them.
_HELD_OUT_DESIGN_EFFECT = 1.5  # held-out images come in groups of related ones
_BETWEEN_CLASS_VARIANCE_FRACTION = 0.3
_MAX_AUTOCORRELATION = 0.9
_MAX_RECENT_OBJECT_COUNT = 32
_MAX_OBJECT_FRACTION = 0.05
# With 0.3 and 0.2, different images in fog counted as repeats, and a loss of over 50 points was not flagged.
_MAX_REPEAT_EVIDENCE_CHANGE = 0.08
_MAX_REPEAT_NOVELTY_CHANGE = 0.05
# Thick fog or a covered lens makes all images alike, so some of those with a novelty of 1 count as new objects.
_EXTREME_IMAGE_INTERVAL = 3
_MAX_WINDOW_SIZE = 100_000
_MIN_VARIANCE = 1e-9

_DESCRIPTIONS: dict[Signal, str] = {
    "novelty": "mean novelty is {:.2f}, expected {:.2f}",
    "unknown": "{:.0%} of images are unknown, expected {:.0%}",
    "undecided": "{:.0%} of images are not decided, expected {:.0%}",
    "evidence": "the top class's evidence is {:.2f}, expected {:.2f}",
    "prototype_use": "prototype use differs from the class's usual one by {:.0%}, expected {:.0%}",
}


@dataclass(frozen=True)
class DriftSignal:
    """The test of one signal.

    Attributes:
        name: "novelty"; "unknown" or "undecided", the fraction of images with that status or with any but "decided";
            "evidence", the top class's `logit - bias`; or "prototype_use", the fraction of that evidence that other
            prototypes than usual supply.
        value: The signal's mean over the window.
        expected: Its mean on held-out images with the window's class mix.
        z_score: The difference in standard errors. It is positive if "evidence" fell, or another signal rose.
        is_drifting: Whether the difference is large, and is significant either alone or in the joint test.
    """

    name: Signal
    value: float
    expected: float
    z_score: float
    is_drifting: bool

    def __str__(self) -> str:
        return _DESCRIPTIONS[self.name].format(self.value, self.expected)


@dataclass(frozen=True)
class DriftStatus:
    """The state of a `DriftMonitor`.

    Attributes:
        image_count: The number of explanations so far.
        sample_count: The number of them in the window. Repeated frames of one object are omitted.
        signals: Each signal's test. It is empty until the window has 30 samples.
        joint_z_score: The combined z-score of "novelty", "evidence" and "prototype_use", or None while `signals` is
            empty.
        class_mix_distance: The total variation distance between the predicted classes of the window and of the held-out
            images, in [0, 1], or None while `signals` is empty. It never raises the alarm.
    """

    image_count: int
    sample_count: int
    signals: tuple[DriftSignal, ...] = ()
    joint_z_score: float | None = None
    class_mix_distance: float | None = None

    @property
    def drifting_signals(self) -> tuple[DriftSignal, ...]:
        """The signals that moved, the most significant first."""
        return tuple(sorted((signal for signal in self.signals if signal.is_drifting), key=lambda each: -each.z_score))

    @property
    def is_drifting(self) -> bool:
        """Whether any signal moved."""
        return any(signal.is_drifting for signal in self.signals)

    def __str__(self) -> str:
        if not self.signals:
            return f"Drift is not tested yet: {self.sample_count} of {MIN_SAMPLE_COUNT} distinct images."
        if not self.is_drifting:
            return f"No drift in the last {self.sample_count} distinct images."
        return f"Drift in the last {self.sample_count} distinct images: {'; '.join(map(str, self.drifting_signals))}."


class _Observation(NamedTuple):
    class_index: int
    novelty: float
    status: str
    contributions: NDArray[np.float64]
    """Of the class's prototypes, in the order of the scores sheet."""


class _Sample(NamedTuple):
    class_index: int
    object_id: int
    values: tuple[float, ...]
    """In the order of `SIGNALS`."""


class _SignalTest(NamedTuple):
    value: float
    expected: float
    z_score: float
    is_large: bool


class DriftMonitor:
    """Tests whether the recent explanations of a SIDE model differ from those of its held-out images.

    It is thread-safe, and its memory does not grow with the number of updates.

    Args:
        explainer: The model, or its card.
        window_size: The number of distinct images to test. A larger window detects a smaller change, later.

    Raises:
        ModelError: If the model has no SIDE head, or its card has no held-out statistics.
        InvalidArgumentError: If `window_size` is out of range.
    """

    def __init__(self, explainer: Explainer | Card, window_size: int = DEFAULT_WINDOW_SIZE) -> None:
        card = explainer if isinstance(explainer, Card) else explainer.card
        if card.side is None:
            raise ModelError("Drift monitoring needs a SIDE head, and this model has none. Run `sidelight train`.")
        if card.side.held_out is None:
            raise ModelError(
                "Drift monitoring needs held-out statistics, and this model's card has none. Train the model again "
                "with release 0.3.0 or later."
            )
        if not (isinstance(window_size, int) and MIN_SAMPLE_COUNT <= window_size <= _MAX_WINDOW_SIZE):
            raise InvalidArgumentError(
                f"`window_size=` must be an integer from {MIN_SAMPLE_COUNT} to {_MAX_WINDOW_SIZE:,}, "
                f"got {window_size!r}."
            )
        self._fingerprint = card.fingerprint
        self._sheet = card.side.sheet
        self._held_out = card.side.held_out
        self._class_indices = {label: index for index, label in enumerate(card.labels)}

        self._lock = threading.Lock()  # guards the attributes below
        self._window: deque[_Sample] = deque(maxlen=window_size)
        self._recent_objects: OrderedDict[int, _Observation] = OrderedDict()
        self._image_count = 0
        self._extreme_image_count = 0
        self._is_next_sampled = True

    def accepts(self, explanation: _ExplanationLike) -> bool:
        """Return whether `explanation` is this model's SIDE explanation of the top class, as `update` requires."""
        return self._find_rejection_reason(explanation) is None

    def update(self, explanation: _ExplanationLike) -> None:
        """Add one image's explanation, or its record as `to_dict` and `read_rows` return it.

        Raises:
            InvalidArgumentError: If it is not this model's SIDE explanation of its top class.
        """
        observation = self._read_observation(explanation)
        fractions = compute_evidence_fractions(observation.contributions)
        distance = compute_profile_distance(fractions, np.array(self._held_out.profiles[observation.class_index]))
        values: dict[Signal, float] = {
            "novelty": observation.novelty,
            "unknown": float(observation.status == "unknown"),
            "undecided": float(observation.status != "decided"),
            "evidence": float(observation.contributions.sum()),
            "prototype_use": float(distance),
        }
        with self._lock:
            self._image_count += 1
            object_id = self._identify_object(observation)
            if self._is_next_sampled:
                if object_id != self._image_count and self._is_overrepresented(object_id):
                    return
                self._window.append(
                    _Sample(observation.class_index, object_id, tuple(map(values.__getitem__, SIGNALS)))
                )
            # Each new object admits the next image. Admitting the new one itself would favor unusual images, because
            # ordinary ones resemble each other by chance.
            self._is_next_sampled = object_id == self._image_count

    def get_status(self) -> DriftStatus:
        """Test the current window."""
        with self._lock:
            samples = list(self._window)
            image_count = self._image_count
        if len(samples) < MIN_SAMPLE_COUNT:
            return DriftStatus(image_count, len(samples))
        class_indices, object_ids, rows = zip(*samples, strict=True)
        class_counts = np.array(self._held_out.class_counts)
        mix_change = np.bincount(class_indices, minlength=len(class_counts)) / len(samples)
        mix_change -= class_counts / class_counts.sum()
        # The samples of one object count as perfectly correlated.
        object_count = len(samples) ** 2 / sum(count**2 for count in Counter(object_ids).values())
        columns = dict(zip(SIGNALS, np.array(rows).T, strict=True))
        tests = {
            name: self._test_signal(name, columns[name], object_count, mix_change, class_counts) for name in SIGNALS
        }
        joint_z_score = _compute_joint_z_score(columns, tests)
        min_z_score = _MIN_CONTRIBUTING_Z_SCORE if joint_z_score > _JOINT_Z_SCORE_THRESHOLD else _Z_SCORE_THRESHOLD
        signals = tuple(
            DriftSignal(name, test.value, test.expected, test.z_score, test.is_large and test.z_score > min_z_score)
            for name, test in tests.items()
        )
        return DriftStatus(image_count, len(samples), signals, joint_z_score, float(np.abs(mix_change).sum() / 2))

    def _find_rejection_reason(self, explanation: _ExplanationLike) -> str | None:
        fields = _get_fields(explanation)
        method = fields.get("method", getattr(explanation, "method", None))
        if method != SideExplanation.method or "error" in fields:
            return f"must be a SIDE explanation, got {fields.get('error', method)!r}"
        if fields["fingerprint"] != self._fingerprint:
            return f"is from the model {fields['fingerprint']}, but the monitor is for {self._fingerprint}"
        if (target := fields["settings"]["target"]) is not None:
            return f"must be of the top class, but has `target={target!r}`"
        return None

    def _read_observation(self, explanation: _ExplanationLike) -> _Observation:
        if reason := self._find_rejection_reason(explanation):
            raise InvalidArgumentError(f"`explanation` {reason}.")
        fields = _get_fields(explanation)
        items = map(_get_fields, fields["evidence"])
        contributions = {item["prototype"]: item["contribution"] for item in items if item["label"] == fields["label"]}
        class_index = self._class_indices[fields["label"]]
        values = np.array([contributions.get(prototype, 0.0) for prototype, _ in self._sheet[class_index]])
        return _Observation(class_index, fields["novelty"], fields["status"], values)

    def _identify_object(self, observation: _Observation) -> int:
        """Return the number of the first image of a recent object that `observation` repeats, or the current number.

        Several objects are remembered, because a detector's boxes and a server's cameras are interleaved.
        """
        if observation.novelty == 1:
            self._extreme_image_count += 1
            if self._extreme_image_count % _EXTREME_IMAGE_INTERVAL == 0:
                return self._image_count
        for object_id, first_observation in reversed(self._recent_objects.items()):
            if _is_repeat(observation, first_observation):
                self._recent_objects.move_to_end(object_id)
                return object_id
        self._recent_objects[self._image_count] = observation
        if len(self._recent_objects) > _MAX_RECENT_OBJECT_COUNT:
            self._recent_objects.popitem(last=False)
        return self._image_count

    def _is_overrepresented(self, object_id: int) -> bool:
        """Return whether an object has its maximum of samples, which one that stays in view soon reaches."""
        sample_count = sum(sample.object_id == object_id for sample in self._window)
        return sample_count > _MAX_OBJECT_FRACTION * len(self._window)

    def _test_signal(
        self, name: Signal, values: NDArray, object_count: float, mix_change: NDArray, class_counts: NDArray
    ) -> _SignalTest:
        reference = self._held_out.signals[name]
        # A rare status may have no held-out image, and so no variance there.
        variance = max(reference.variance, float(values.var()), _MIN_VARIANCE)
        expected = reference.mean
        reliabilities = np.zeros(len(class_counts))
        if reference.class_means is not None:
            # The posterior of a random-effects model: a class with few images stays near the overall mean.
            between = _BETWEEN_CLASS_VARIANCE_FRACTION * class_counts / _HELD_OUT_DESIGN_EFFECT
            reliabilities = between / (between + 1 - _BETWEEN_CLASS_VARIANCE_FRACTION)
            expected += float(mix_change @ (reliabilities * (np.array(reference.class_means) - reference.mean)))
        relative_variance = (
            _compute_variance_inflation(values) / object_count
            + _HELD_OUT_DESIGN_EFFECT / reference.image_count
            + _BETWEEN_CLASS_VARIANCE_FRACTION * np.square(mix_change) @ (1 - reliabilities)
        )
        mean = float(values.mean())
        difference = _get_direction(name) * (mean - expected)
        z_score = float(difference / np.sqrt(variance * relative_variance))
        return _SignalTest(mean, expected, z_score, is_large=difference > _MIN_EFFECT_SIZE * variance**0.5)


def _get_direction(name: Signal) -> int:
    """Return the sign of a change that indicates lower reliability."""
    return -1 if name == "evidence" else 1


def _compute_joint_z_score(columns: Mapping[Signal, NDArray], tests: Mapping[Signal, _SignalTest]) -> float:
    """Combine the continuous signals by Stouffer's method, with their correlations in the window."""
    centered = np.array([_get_direction(name) * (columns[name] - tests[name].value) for name in _JOINT_SIGNALS])
    units = centered / np.sqrt(np.maximum(np.square(centered).sum(1, keepdims=True), _MIN_VARIANCE))
    correlations = np.maximum(units @ units.T, np.eye(len(units)))
    return sum(tests[name].z_score for name in _JOINT_SIGNALS) / float(np.sqrt(correlations.sum()))


def _get_fields(value: object) -> Mapping[str, Any]:
    """Return a record itself, or the attributes of an explanation or evidence, which have the same names."""
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def _is_repeat(observation: _Observation, earlier: _Observation) -> bool:
    if observation.class_index != earlier.class_index:
        return False
    if abs(observation.novelty - earlier.novelty) > _MAX_REPEAT_NOVELTY_CHANGE:
        return False
    change = np.abs(observation.contributions - earlier.contributions).sum()
    return bool(change <= _MAX_REPEAT_EVIDENCE_CHANGE * np.abs(earlier.contributions).sum())


def _compute_variance_inflation(values: NDArray) -> float:
    """Return the factor by which autocorrelation multiplies the variance of a mean, under an AR(1) model."""
    centered = values - values.mean()
    correlation = centered[1:] @ centered[:-1] / max(centered @ centered, _MIN_VARIANCE)
    correlation = min(max(float(correlation), 0.0), _MAX_AUTOCORRELATION)
    return (1 + correlation) / (1 - correlation)
