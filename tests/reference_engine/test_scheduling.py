"""The engine's bookkeeping, over a stand-in model that checks what each step would read and write."""

from collections import Counter
from collections.abc import Sized
from weakref import ref
from zlib import crc32

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from attnlib import Mask
from attnlib.reference_engine.engine import Engine
from attnlib.reference_engine.execution.step import StepInput
from attnlib.reference_engine.kernels import Kernels
from attnlib.reference_engine.scheduling import page_tables, scheduler
from attnlib.reference_engine.scheduling.admission import Admission
from attnlib.reference_engine.scheduling.page_pool import PagePool
from attnlib.reference_engine.scheduling.page_tables import NO_PAGE, PageTables
from attnlib.reference_engine.scheduling.scheduler import MAX_SCORED, Scheduler
from tests.reference_engine.models import greedy

VOCAB = 4


def following(tokens):
    return crc32(bytes(tokens)) % VOCAB


class Auditor:
    """Stands for the runner. A slot holds the tokens up to its own, so any stale or foreign key shows."""

    device, kernels, tp_group = torch.device("cpu"), Kernels(), None

    def __init__(self, tables):
        self.tables, self.cache, self.steps = tables, {}, []
        self.sampled = torch.zeros(256, dtype=torch.int64)

    def run(self, chunks):
        pool, size = self.tables.pool, self.tables.pool.page_size
        step, logits = StepInput.of(chunks, size, VOCAB), []
        self.steps = [*self.steps[-9:], [(chunk.start, chunk.end) for chunk in chunks]]
        assert 0 < min(step.query_lens) <= sum(step.query_lens) <= self.tables.max_chunk
        columns = iter(step.inputs.T.tolist())
        for i, (sequence, start, end, *_) in enumerate(chunks):
            tokens = list(sequence.tokens[:start])
            for position in range(start, end):
                token, given, *slots = next(columns)
                tokens.append(token if token < VOCAB else int(self.sampled[token - VOCAB]))
                assert given == position
                for group, slot in enumerate(slots):
                    assert pool.ref_counts[slot // size] == 1, "a page that is written has one holder"
                    self.cache[slot] = group, bytes(tokens)
                logits.append(torch.eye(VOCAB)[following(tokens)])
            for group, window in enumerate(mask.sliding_window for mask in self.tables.masks):
                for key in range(max(start - window + 1, 0) if window else 0, end):
                    slot = step.tables[group, i, key // size] * size + key % size
                    assert self.cache[slot] == (group, bytes(tokens[: key + 1]))
        return torch.stack(logits)[step.rows]


def engine_of(pages=64, page_size=4, max_seqs=4, max_tokens=8, windows=(None,), overlap=False):
    tables = PageTables(
        PagePool(pages, page_size), [Mask(sliding_window=each) for each in windows], max_tokens, prefix_caching=True
    )
    limits = {"vocab_size": VOCAB, "max_model_len": 4096, "capacity": tables.capacity}
    admission = Admission(None, **limits, end_tokens=frozenset(), seed=0)
    engine = Engine(Auditor(tables), Scheduler(tables, max_seqs), admission)
    engine.overlap = overlap
    return engine


def drain(engine):
    for _ in range(100_000):
        if not engine.busy:
            return
        engine.step()
    raise AssertionError("the engine makes no progress")


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 2, 4]),
        tokens=st.integers(12, 60),
        max_seqs=st.integers(1, 5),
        max_tokens=st.integers(1, 16),
        windows=st.sampled_from([(None,), (1,), (5,), (4, None), (None, 3, 8)]),
        overlap=st.booleans(),
        patience=st.sampled_from([2, 256]),
    )
    def start(self, page_size, tokens, patience, **options):
        self.patch = pytest.MonkeyPatch()
        for module in (page_tables, scheduler):
            self.patch.setattr(module, "WORTH_A_STEP", patience)
        self.engine = engine_of(tokens // page_size * len(options["windows"]), page_size, **options)
        self.scheduler, self.requests = self.engine.scheduler, []

    @rule(
        shared=st.integers(0, 16),
        own=st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=6),
        new=st.integers(1, 12),
        n=st.integers(1, 2),
        stop=st.sampled_from([[], [0]]),
        scores=st.sampled_from([None, None, 0]),
    )
    def add(self, shared, own, new, n, stop, scores):
        params = greedy(new, n=n, stop_token_ids=stop, prompt_logprobs=scores)
        if shared + len(own) + new - 1 <= self.scheduler.tables.capacity:
            self.requests.append((self.engine.add([1] * shared + own, params), params))

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        for _ in range(steps):
            self.engine.step()

    @precondition(lambda self: self.requests)
    @rule(which=st.integers(0, 3))
    def abort(self, which):
        request, _ = self.requests[-1 - which % len(self.requests)]
        self.engine.abort(request)
        assert request.finished

    @precondition(lambda self: self.scheduler.running)
    @rule()
    def preempt(self):
        self.scheduler.preempt()

    @invariant()
    def running_sequences_hold_exactly_the_pages_that_are_not_free(self):
        held = Counter(page for each in self.scheduler.running for table in each.tables for page in table)
        held.pop(NO_PAGE, None)
        assert held == self.scheduler.pool.ref_counts
        assert set(held) <= set(range(self.scheduler.pool.num_pages))
        assert len(self.scheduler.running) <= self.scheduler.max_seqs
        assert not any(each.tables for each in self.scheduler.waiting)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        try:
            drain(self.engine)
        finally:
            self.patch.undo()
        pool = self.scheduler.pool
        assert sorted(pool.allocate() for _ in range(pool.free)) == list(range(pool.num_pages))
        for request, params in self.requests:
            expected = []
            while len(expected) < params.max_tokens and not set(expected) & set(params.stop_token_ids):
                expected.append(following(request.prompt_token_ids + expected))
            for output in request.outputs:
                aborted = output.finish_reason == "abort"
                assert output.token_ids == (expected[: len(output.token_ids)] if aborted else expected)
            if request.prompt_logprobs and request.outputs[0].finish_reason != "abort":
                assert [next(iter(each)) for each in request.prompt_logprobs[1:]] == request.prompt_token_ids[1:]


TestNoPageLeaksOrHasTwoWriters = Machine.TestCase
TestNoPageLeaksOrHasTwoWriters.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=250, stateful_step_count=30
)


def test_decoding_goes_on_while_a_long_prompt_is_read_in_chunks():
    engine = engine_of()
    engine.add([0] * 2, greedy(3))
    engine.add([1] * 16, greedy(2))
    drain(engine)
    assert engine.runner.steps == [[(0, 6), (0, 2)], [(6, 13), (2, 3)], [(13, 16), (3, 4)], [(16, 17)]]


def test_a_step_scores_a_bounded_number_of_prompt_positions():
    engine = engine_of(pages=128, max_tokens=2048)
    engine.add([0] * (MAX_SCORED + 10), greedy(1, prompt_logprobs=0))
    drain(engine)
    assert engine.runner.steps == [[(0, MAX_SCORED)], [(MAX_SCORED, MAX_SCORED + 10)]]


def cached(engine, prompt, **options):
    request = engine.add(prompt, greedy(1, **options))
    drain(engine)
    return request.num_cached_tokens


def test_whole_pages_are_reused_but_for_positions_whose_logits_are_wanted():
    engine = engine_of()
    assert [cached(engine, [1] * n) for n in (12, 12, 13, 7)] == [0, 8, 12, 4]
    assert cached(engine, [2] * 4 + [1] * 9) == 0
    assert cached(engine, [1] * 13, prompt_logprobs=0) == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_arrive_together_share_the_first_ones_pages(overlap):
    engine = engine_of(pages=128, page_size=16, max_seqs=8, max_tokens=2048, overlap=overlap)
    prompts = [[1] * 300 + [i] * 20 for i in range(3)] + [[2] * 300, [1] * 100 + [0] * 200]
    requests = [engine.add(prompt, greedy(4)) for prompt in prompts]
    for _ in range(2):
        engine.step()
    assert [each.num_cached_tokens for each in requests] == [0, 288, 288, 0, 96]
    assert len({each.tables[0][:18].tobytes() for each in engine.scheduler.running[:3]}) == 1
    drain(engine)
    assert [each.outputs[0].token_ids[0] for each in requests] == [following(prompt) for prompt in prompts]


def test_pages_are_not_published_before_they_are_written():
    engine = engine_of()
    request = engine.add([1] * 20, greedy())
    engine.scheduler.schedule()
    engine.abort(request)
    assert cached(engine, [1] * 20) == 0
    request = engine.add([2] * 20, greedy())
    engine.step()
    engine.abort(request)
    assert cached(engine, [2] * 20) == 8


def test_a_full_pool_evicts_the_end_of_the_oldest_prefix():
    engine = engine_of(pages=8)
    assert [cached(engine, [token] * n) for token, n in ((1, 16), (2, 12), (3, 8), (2, 13))] == [0, 0, 0, 12]
    assert cached(engine, [1] * 16) == 8


def test_pages_behind_a_window_are_freed():
    engine, most = engine_of(pages=32, windows=(6, None)), 0
    assert engine.scheduler.tables.capacity == 112  # two full tables would hold 64
    request = engine.add([1] * 100, greedy(13))
    while engine.busy:
        engine.step()
        most = max([most, *(sum(page != NO_PAGE for page in each.tables[0]) for each in engine.scheduler.running)])
    assert (len(request.outputs[0].token_ids), most, engine.scheduler.preemptions) == (13, 2, 0)


def test_nothing_is_kept_of_finished_requests_but_the_pages_that_fit():
    engine = engine_of(pages=12, max_tokens=64, overlap=True)
    requests = [ref(engine.add([i >> 2 * digit & 3 for digit in range(9)], greedy(2))) for i in range(200)]
    drain(engine)
    assert not any(request() for request in requests)
    assert max(len(each) for each in vars(engine.scheduler.pool).values() if isinstance(each, Sized)) <= 12
