"""A compact summary of a run's records, which stays small for hundreds of thousands of images."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from sdk.errors import RecordError
from sdk.reports.record_items import NO_ITEMS, select_item_format
from sdk.results.records import Record, RecordKey, get_record_key

MAX_ITEM_COUNT = 6
"""Items shown for each record, and prototypes shown for each class."""
_MODEL_FIELDS = ("method", "fingerprint", "precision")


class StatusDisplay(NamedTuple):
    """The text of a status, and its rank in the report. Lower ranks come first."""

    text: str
    rank: int


UNDECIDED_RANK = 1
STATUS_DISPLAYS = {
    "error": StatusDisplay("error", 0),
    "unknown": StatusDisplay("unknown (unlike the training images)", UNDECIDED_RANK),
    "none": StatusDisplay("no class has enough evidence", UNDECIDED_RANK),
    "several": StatusDisplay("several classes", UNDECIDED_RANK),
    "decided": StatusDisplay("decided", 2),
    "explained": StatusDisplay("explained", 2),  # a record of a method that has no status
}


class ClassResult(NamedTuple):
    """One class of a record: its score in [0, 1], and the (identifier, value) of its strongest items."""

    label: str
    score: float
    items: list[tuple[int, float]]


@dataclass
class RunEntry:
    """The displayed fields of one record.

    Attributes:
        key: The record's key within its run.
        name: The file name, with the time for a video frame.
        status: A key of `STATUS_DISPLAYS`.
        classes: The explained class, and then any other activated ones. Empty for an error.
        error: The error message, if `status` is "error".
    """

    key: RecordKey
    name: str
    status: str
    classes: list[ClassResult] = field(default_factory=list)
    error: str = ""

    @property
    def score(self) -> float:
        """The score of the explained class, or 0 for an error."""
        return self.classes[0].score if self.classes else 0


class RunSummary:
    """Summarizes a run's records in one pass.

    Args:
        records: The records of one model and method.

    Attributes:
        entries: One for each record: errors first, then undecided records, each in ascending order of score.
        provenance: The method, fingerprint and precision that all records share.
        item_format: How the records store their items.
        item_titles: The title for each item identifier.
        has_peaks_only: Whether the records come from a model file that has no maps.

    Raises:
        RecordError: The records come from more than one model or method.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.entries: list[RunEntry] = []
        self.provenance: Record = {}
        self.item_format = NO_ITEMS
        self.item_titles: dict[int, str] = {}
        self.has_peaks_only = False
        self._prototype_sums: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for record in records:
            self._check_provenance(record)
            self._add_record(record)
        self.entries.sort(key=lambda entry: (STATUS_DISPLAYS[entry.status].rank, entry.score))

    def select_representative_keys(self, max_count: int) -> set[RecordKey]:
        """Return the keys of at most `max_count` records without errors.

        Half are the first entries. The rest are taken round-robin from each (class, status) group, so that every
        filter of the report starts with some of them.
        """
        group_sizes: Counter[tuple[str, str]] = Counter()
        candidates = []
        for index, entry in enumerate(entry for entry in self.entries if entry.status != "error"):
            group = (entry.classes[0].label, entry.status)
            group_sizes[group] += 1
            round_index = 0 if index < max_count // 2 else group_sizes[group]
            candidates.append((round_index, index, entry.key))
        return {key for _, _, key in heapq.nsmallest(max_count, candidates)}

    def compute_top_prototypes(self) -> dict[str, list[tuple[int, float]]]:
        """Return each class's (prototype, mean contribution) pairs with the highest means, in descending order."""
        record_counts = Counter(result.label for entry in self.entries for result in entry.classes)
        top_prototypes = {}
        for label, sums in self._prototype_sums.items():
            top_sums = heapq.nlargest(MAX_ITEM_COUNT, sums.items(), key=itemgetter(1))
            top_prototypes[label] = [(index, round(total / record_counts[label], 2)) for index, total in top_sums]
        return top_prototypes

    def _check_provenance(self, record: Record) -> None:
        provenance = {name: record[name] for name in _MODEL_FIELDS}
        if self.provenance and provenance != self.provenance:
            raise RecordError(
                f"The record for {record['path']} has another model or method ({provenance}) than the records before "
                f"it ({self.provenance}). Keep each run in its own file."
            )
        self.provenance = provenance

    def _add_record(self, record: Record) -> None:
        key = get_record_key(record)
        name = f"{record['path']} at {record['time']:.2f} s" if "frame" in record else record["path"]
        if "track" in record:
            name += f", track {record['track']}"
        elif "box_index" in record:
            name += f", box {record['box_index']}"
        if "error" in record:
            self.entries.append(RunEntry(key, name, "error", error=record["error"]))
            return

        if self.item_format is NO_ITEMS:
            self.item_format = select_item_format(record)
        self.has_peaks_only |= self.item_format.has_peaks_only(record)
        scores = {record["label"]: record["score"]} | self.item_format.read_other_scores(record)
        classes = [ClassResult(label, score, self._add_items(record, label)) for label, score in scores.items()]
        self.entries.append(RunEntry(key, name, record.get("status", "explained"), classes))

    def _add_items(self, record: Record, label: str) -> list[tuple[int, float]]:
        """Accumulate a class's items, and return the strongest."""
        items = self.item_format.read_items(record, label)
        for item in items:
            self.item_titles[item.identifier] = item.title
            if self.item_format.has_prototypes:
                self._prototype_sums[label][item.identifier] += item.value
        return [(item.identifier, round(item.value, 2)) for item in items[:MAX_ITEM_COUNT]]
