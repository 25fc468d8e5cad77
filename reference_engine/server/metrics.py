"""What `/metrics` reports."""

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from attnlib.reference_engine.engine import Engine


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "attnlib", "registry": self.registry}
        self.requests = Counter("requests", "Generation requests, by status.", ["status"], **options)
        self.prompt_tokens = Counter("prompt_tokens", "Prompt tokens accepted.", **options)
        self.output_tokens = Counter("generation_tokens", "Tokens of requests that ended.", **options)
        histogram = partial(Histogram, buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600))
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to a token.", **options)
        self.latency = histogram("request_latency_seconds", "From arrival to the last token.", **options)
        self._preemptions = Counter("preemptions", "Sequences that lost their pages.", **options)
        self._running = Gauge("sequences_running", "Sequences in the batch.", **options)
        self._waiting = Gauge("sequences_waiting", "Sequences that wait for the batch.", **options)
        self._pages = Gauge("pages", "Pages in the KV cache.", **options)
        self._free = Gauge("pages_free", "Pages that no sequence holds.", **options)
        self._drafted = Counter("draft_tokens", "Tokens that were guessed and verified.", **options)
        self._accepted = Counter("draft_tokens_accepted", "Those that were right.", **options)
        self._counted: dict[Counter, int] = {}

    def read(self, engine: Engine) -> None:
        """Call it between steps, on the engine's thread."""
        scheduler = engine.scheduler
        self._running.set(len(scheduler.running))
        self._waiting.set(len(scheduler.waiting))
        self._pages.set(scheduler.pool.num_pages)
        self._free.set(scheduler.pool.free)
        self._raise_to(self._preemptions, scheduler.preemptions)
        if engine.drafter:
            self._raise_to(self._drafted, engine.drafter.drafted)
            self._raise_to(self._accepted, engine.drafter.accepted)

    def _raise_to(self, counter: Counter, total: int) -> None:
        counter.inc(total - self._counted.get(counter, 0))
        self._counted[counter] = total
