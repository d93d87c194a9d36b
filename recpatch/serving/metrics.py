"""What `GET /metrics` shows to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROWS = [2**power for power in range(11)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "recpatch_requests", "Answers of POST /predict", ["status"], registry=registry
        )
        self.in_progress = Gauge(
            "recpatch_requests_in_progress", "Requests that await an answer", registry=registry
        )
        self.seconds = Histogram(
            "recpatch_request_seconds", "Time to an answer", buckets=_SECONDS, registry=registry
        )
        self.batch_rows = Histogram(
            "recpatch_batch_rows", "Rows scored in one call", buckets=_ROWS, registry=registry
        )
        self.reloads = Counter(
            "recpatch_reloads", "Loads of a changed bundle", ["result"], registry=registry
        )
        self.step = Gauge("recpatch_model_step", "The model's training step", registry=registry)
        # An alert on an increase needs the series before the first failure.
        for result in ("loaded", "failed"):
            self.reloads.labels(result)
