from hypothesis import given, settings
from hypothesis import strategies as st

from attnlib.reference_engine.pages import PagePool
from attnlib.reference_engine.scheduler import MAX_SCORED, Scheduler
from tests.reference_engine.models import sequence


def advance(scheduler, chunks):
    """What the engine does with a step, less the model."""
    for each, _, end, scored, samples in chunks:
        each.computed = end
        if scored:
            each.request.prompt_logprobs += scored
        if samples:
            each.append(0)
        if each.output.finish_reason:
            scheduler.finish(each)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    requests=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 12), st.sampled_from([None, 0])), max_size=8),
    page_size=st.sampled_from([1, 4, 16]),
    spare_pages=st.integers(0, 6),
    max_seqs=st.integers(1, 5),
    max_tokens=st.integers(1, 24),
)
def test_every_request_ends_and_reads_only_its_own_keys(requests, page_size, spare_pages, max_seqs, max_tokens):
    sequences = [sequence([0] * n, max_tokens=new, prompt_logprobs=scores) for n, new, scores in requests]
    longest = max((each.max_len - 1 for each in sequences), default=1)
    pool = PagePool(-(-longest // page_size) + spare_pages, page_size)
    scheduler, cache = Scheduler(pool, max_seqs, max_tokens), {}
    scheduler.waiting += sequences
    while scheduler.waiting or scheduler.running:
        chunks = scheduler.schedule()
        assert 0 < len(chunks) <= max_seqs
        assert sum(chunk.end - chunk.start for chunk in chunks) <= max_tokens
        held = [page for each in sequences for page in each.pages]
        assert len(held) == len(set(held) & set(range(pool.num_pages))) == pool.num_pages - pool.free
        for each, start, end, scored, _ in chunks:
            assert start < end
            assert set(scored) <= set(range(start, end))
            slots = [(each.pages[i // page_size], i % page_size) for i in range(end)]
            cache |= {slots[i]: (each, i) for i in range(start, end)}
            assert [cache[slot] for slot in slots] == [(each, i) for i in range(end)]
        advance(scheduler, chunks)
    assert pool.free == pool.num_pages
    for each, (n, new, scores) in zip(sequences, requests, strict=True):
        assert len(each.output.token_ids) == new
        assert each.request.prompt_logprobs == (None if scores is None else [None, *range(n - 1)])


def steps(scheduler, *sequences):
    scheduler.waiting += sequences
    while chunks := scheduler.schedule():
        yield [(chunk.start, chunk.end) for chunk in chunks]
        advance(scheduler, chunks)


def test_decoding_goes_on_while_a_long_prompt_is_read_in_chunks():
    found = steps(Scheduler(PagePool(16, 4), 4, 8), sequence([0] * 2, max_tokens=3), sequence([0] * 16, max_tokens=2))
    assert list(found) == [[(0, 2), (0, 6)], [(2, 3), (6, 13)], [(3, 4), (13, 16)], [(16, 17)]]


def test_a_step_scores_a_bounded_number_of_prompt_positions():
    long = sequence([0] * (MAX_SCORED + 10), max_tokens=1, prompt_logprobs=0)
    assert list(steps(Scheduler(PagePool(64, 16), 4, 2048), long)) == [
        [(0, MAX_SCORED)],
        [(MAX_SCORED, MAX_SCORED + 10)],
    ]
