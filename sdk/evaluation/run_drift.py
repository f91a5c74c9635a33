"""The stretches of a stored run in which `DriftMonitor` raises its alarm."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sdk.core.files import PathLike
from sdk.evaluation.drift import DriftMonitor, DriftStatus
from sdk.models.card import Card
from sdk.models.card_search import find_card
from sdk.results.records import Record

_TEST_INTERVAL = 20  # in records
_MAX_LISTED_ALARM_COUNT = 10


@dataclass
class _Alarm:
    first_name: str
    last_name: str
    peak_status: DriftStatus


class RunDrift:
    """Tests a run's records for drift, in their order.

    Args:
        model: The model file that made the run. Without it, or without its held-out statistics, nothing is tested.
    """

    def __init__(self, model: PathLike | None) -> None:
        card = find_card(Path(model), Card) if model else None
        self._monitor = DriftMonitor(card) if card and card.side and card.side.held_out else None
        self._alarms: list[_Alarm] = []
        self._is_drifting = False

    def observe_records(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield each of `records`, after adding it to the test if it explains the model's top class."""
        last_record = None
        record_count = 0
        for record in records:
            if self._monitor and self._monitor.accepts(record):
                self._monitor.update(record)
                last_record = record
                record_count += 1
                if record_count % _TEST_INTERVAL == 0:
                    self._record_status(self._monitor.get_status(), record)
            yield record
        if self._monitor and last_record:
            self._record_status(self._monitor.get_status(), last_record)

    def format_lines(self) -> list[str]:
        """Describe each alarm, or say that there was none. The list is empty if no record was tested."""
        status = self._monitor.get_status() if self._monitor else DriftStatus(0, 0)
        if not self._alarms and status.signals:
            return ["No drift: this run's images resemble the model's held-out images."]
        if not self._alarms:
            return [str(status)] if status.image_count else []
        lines = [
            f"Drift from {alarm.first_name} to {alarm.last_name}. "
            f"At its peak, {'; '.join(map(str, alarm.peak_status.drifting_signals))}."
            for alarm in self._alarms[:_MAX_LISTED_ALARM_COUNT]
        ]
        if omitted_count := len(self._alarms) - len(lines):
            lines.append(f"Not shown: {omitted_count} later drift alarms.")
        return lines

    def _record_status(self, status: DriftStatus, record: Record) -> None:
        if status.is_drifting:
            name = f"{record['time']:.1f} s of {record['path']}" if "frame" in record else record["path"]
            if not self._is_drifting:
                self._alarms.append(_Alarm(name, name, status))
            alarm = self._alarms[-1]
            alarm.last_name = name
            alarm.peak_status = max(alarm.peak_status, status, key=lambda each: each.drifting_signals[0].z_score)
        self._is_drifting = status.is_drifting
