"""What /metrics tells Prometheus."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sharding.runtime.engine.generation import Generation
from sharding.runtime.engine.replicas import engines_of
from sharding.runtime.engine.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._model = Info("shardc_model", "The model's name, and its weights' identity.", registry=registry)
        self._responses = Counter("shardc_responses", "Responses of the API.", ["status"], registry=registry)
        self._seconds = Histogram(
            "shardc_request_seconds",
            "From a request to the end of its answer, if it has succeeded.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._ended = Counter("shardc_generations", "Generations that ended.", ["reason"], registry=registry)
        self._first, self._between = (
            Histogram(f"shardc_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("first_token", "From a request to its first token."),
                ("next_token", "A generation's mean time from one token to the next."),
            )
        )

    def watch(self, service: Service | None, name: str, weights: str | None) -> None:
        """Once the model is loaded."""
        self._model.info({"model": name, "weights": weights or "unknown"})
        if service:
            self.registry.register(_EngineState(service))

    def count_response(self, route: str, status: int, seconds: float) -> None:
        self._responses.labels(status).inc()
        if status == 200:
            self._seconds.labels(route).observe(seconds)

    def count_generations(self, generations: Sequence[Generation], began: float) -> None:
        for generation in generations:
            self._ended.labels(generation.finish or "cancelled").inc()
            if times := generation.times:
                self._first.observe(times[0] - began)
            if len(times) > 1:
                self._between.observe((times[-1] - times[0]) / (len(times) - 1))


class _EngineState(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        engines, totals = engines_of(self._service.engine), self._service.engine.totals
        schedulers, pools = [it.scheduler for it in engines], [it.state.pages.pool for it in engines]
        waiting = sum(len(it.waiting) for it in schedulers) + self._service.held_back
        for name, text, value in (
            ("requests_running", "Generations in the batch.", sum(len(it.running) for it in schedulers)),
            ("requests_waiting", "Generations that wait for their turn.", waiting),
            ("pages", "The size of the cache.", sum(it.size for it in pools)),
            ("pages_used", "Pages that a generation holds.", sum(it.size - it.free for it in pools)),
        ):
            yield GaugeMetricFamily(f"shardc_{name}", text, value)
        for name, text, value in (
            ("prompt_tokens", "Tokens of prompts.", totals.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were found in the cache.", totals.reused_tokens),
            ("generated_tokens", "New tokens.", totals.generated_tokens),
            ("drafted_tokens", "Drafts that were checked.", totals.drafted_tokens),
            ("accepted_tokens", "Drafts that were right.", totals.accepted_tokens),
            (
                "preemptions",
                "Generations that had to give up their pages for a while.",
                sum(it.preemptions for it in schedulers),
            ),
        ):
            yield CounterMetricFamily(f"shardc_{name}", text, value)
