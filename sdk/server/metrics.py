"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sdk.evaluation.drift import DriftMonitor
from sdk.methods.base import Explanation
from sdk.models.card import Card

_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32)
# By the end of each metric's name: the attribute of `DriftSignal`, and the help text.
_DRIFT_SIGNAL_METRICS = {
    "alarm": ("is_drifting", "1 if the signal has moved."),
    "value": ("value", "The signal's mean over the window."),
    "expected": ("expected", "The signal's mean on held-out images with the window's class mix."),
    "z_score": ("z_score", "The difference between the two, in standard errors."),
}


class ServerMetrics:
    """The metrics of one server. No label's value comes from a request, so the number of series is bounded.

    Args:
        card: The model's card. If it has held-out statistics, the metrics include drift.

    Attributes:
        registry: All metrics, including the process's CPU time and memory.
        batch_size: The images in each call to a method.
        queue_size: The images that wait for each method.
    """

    def __init__(self, card: Card) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.batch_size = Histogram(
            "sidelight_batch_size", "Images in a batch.", ["method"], registry=registry, buckets=_BATCH_SIZE_BUCKETS
        )
        self.queue_size = Gauge("sidelight_queue_size", "Images that wait for a worker.", ["method"], registry=registry)
        self._request_duration = Histogram(
            "sidelight_request_duration_seconds",
            "Time from a request's headers to its response.",
            ["route", "code"],
            registry=registry,
            buckets=_DURATION_BUCKETS,
        )
        self._explanation_count = Counter(
            "sidelight_explanations", "Explanations returned.", ["method", "status"], registry=registry
        )
        self._drift_monitor = DriftMonitor(card) if card.side and card.side.held_out else None
        if self._drift_monitor:
            registry.register(_DriftCollector(self._drift_monitor))

    def observe_request(self, route: str, status_code: int, seconds: float) -> None:
        """Record a completed request."""
        self._request_duration.labels(route, status_code).observe(seconds)

    def observe_explanation(self, explanation: Explanation) -> None:
        """Record an explanation. It is called once for each one that any route returns, always on the event loop."""
        self._explanation_count.labels(explanation.method, getattr(explanation, "status", "")).inc()
        if self._drift_monitor and self._drift_monitor.accepts(explanation):
            self._drift_monitor.update(explanation)


class _DriftCollector(Collector):
    """Runs the drift test when the metrics are read, so that a request only adds to the window."""

    def __init__(self, monitor: DriftMonitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._monitor.get_status()
        yield GaugeMetricFamily("sidelight_drift", "1 if any drift signal has moved.", float(status.is_drifting))
        yield GaugeMetricFamily("sidelight_drift_samples", "Distinct images in the window.", status.sample_count)
        for suffix, (attribute, description) in _DRIFT_SIGNAL_METRICS.items():
            family = GaugeMetricFamily(f"sidelight_drift_signal_{suffix}", description, labels=["signal"])
            for signal in status.signals:
                family.add_metric([signal.name], float(getattr(signal, attribute)))
            yield family
