"""The queue's and the batches' Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SIZES = tuple(2**power for power in range(11))


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.queue_tokens = Gauge("t5serve_queue_tokens", "Tokens that wait for inference.", registry=registry)
        self._batch_size = Histogram("t5serve_batch_size", "Texts in a batch.", buckets=SIZES, registry=registry)
        self.tokens = Counter("t5serve_tokens", "Tokens encoded or decoded, pads included.", registry=registry)
        self._padding = Histogram(
            "t5serve_padding_share",
            "The share of a batch's rows in attention that are padding.",
            buckets=(0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75),
            registry=registry,
        )

    def record_batch(self, lengths: list[int], *, padded: bool) -> None:
        num_tokens = sum(lengths)
        num_rows = len(lengths) * max(lengths) if padded else num_tokens
        self._batch_size.observe(len(lengths))
        self._padding.observe(1 - num_tokens / num_rows)
