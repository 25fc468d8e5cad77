"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from attnlib.reference_engine.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("attnlib_requests", "Generation requests, by status.", ["status"], registry=registry)
        self.prompt_tokens = Counter("attnlib_prompt_tokens", "Prompt tokens accepted.", registry=registry)
        self.output_tokens = Counter("attnlib_generation_tokens", "Tokens of requests that ended.", registry=registry)
        self.first_token = Histogram(
            "attnlib_time_to_first_token_seconds", "From arrival to a token.", buckets=_SECONDS, registry=registry
        )
        self.latency = Histogram(
            "attnlib_request_latency_seconds", "From arrival to the last token.", buckets=_SECONDS, registry=registry
        )
        self._preemptions = Counter("attnlib_preemptions", "Sequences that lost their pages.", registry=registry)
        self._running = Gauge("attnlib_sequences_running", "Sequences in the batch.", registry=registry)
        self._waiting = Gauge("attnlib_sequences_waiting", "Sequences that wait for the batch.", registry=registry)
        self._pages = Gauge("attnlib_pages", "Pages in the KV cache.", registry=registry)
        self._free = Gauge("attnlib_pages_free", "Pages that no sequence holds.", registry=registry)
        self._counted_preemptions = 0

    def read(self, engine: Engine) -> None:
        """Call it between steps, on the engine's thread."""
        scheduler = engine.scheduler
        self._running.set(len(scheduler.running))
        self._waiting.set(len(scheduler.waiting))
        self._pages.set(scheduler.pool.num_pages)
        self._free.set(scheduler.pool.free)
        self._preemptions.inc(scheduler.preemptions - self._counted_preemptions)
        self._counted_preemptions = scheduler.preemptions
