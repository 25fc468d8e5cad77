"""Splitting the keys of a batch's last tiles, so that the last wave fills the card."""

from types import SimpleNamespace

import pytest
import torch

import attnlib
from tests.backends.subjects import both_phases, case_for

waves = pytest.importorskip("attnlib.backends.triton.waves")
from attnlib.backends.triton import tiles, work  # noqa: E402

BACKEND = attnlib.get_backend("triton")


def late_split(lengths, graph=False, **fields):
    """On 132 multiprocessors, with heads 32/4: a tile is 16 queries, and there are four of each."""
    spec = attnlib.Spec(32, 128, num_kv_heads=4, device="cpu", **fields)
    queries, keys = zip(*lengths, strict=True)
    plan = SimpleNamespace(graph=graph, max_kv_len=max(keys), host_query_lens=queries, host_kv_lens=keys)
    return waves.late_split(spec, tiles.HOPPER[128], plan, range(5, 2**31), sum(-(-n // 16) for n in queries), 132)


@pytest.mark.parametrize(
    ("tile_count", "want"),
    [(20, (0, 3)), (33, None), (44, (33, 3)), (66, None), (70, (66, 8)), (3004, None)],
    ids=["80 of 132", "one wave", "and a third", "two waves", "and an eighth", "too many to matter"],
)
def test_the_last_wave_is_filled(tile_count, want):
    assert late_split([(16, 20000)] * tile_count) == want


@pytest.mark.parametrize(
    "change",
    [
        {"graph": True},
        {"batch_invariant": True},
        {"sliding_window": 4096},
        {"lengths": [(16, 1500)] * 44},
        {"lengths": [(16, 20000)] * 43 + [(16, 3000)]},
        {"lengths": [(16 * 176, 16 * 176)]},
    ],
    ids=["a bucket", "invariance", "a window", "few keys", "unlike lengths", "a whole prompt"],
)
def test_tiles_stay_whole(change):
    assert late_split(**{"lengths": [(16, 20000)] * 44} | change) is None


def test_late_splits_fit_in_the_workspace():
    found = {count: late_split([(16, 100_000)] * count) for count in range(1, 200)}
    parts = [(count - late.whole_tiles) * late.splits * 4 for count, late in found.items() if late]
    assert 2 * 132 < max(parts) <= waves.MOST_SPLIT_WAVES * 132


@both_phases
@pytest.mark.parametrize("late", [(0, 2), (1, 2), (3, 3), (4, 4)], ids=str)
def test_splits_start_at_any_tile(monkeypatch, phase, late):
    """The sequences have two, no, one and two tiles of the portable kernel."""
    tile, schedule, made = tiles.Tile(64, 32, 4, 2, 2, 1024), work.Work.schedule, []

    def schedule_long(self, plan, *args, **options):
        schedule(self, plan, *args, **options | {"even_waves": self.tile == tile})
        if self.tile == tile:
            made.append(self._queue[0][: int(self._queue[1][0]), 6].tolist())

    usual = tiles.tile_for
    monkeypatch.setattr(tiles, "tile_for", lambda *key: tile if key[1] == "long" else usual(*key))
    monkeypatch.setattr(tiles, "hopper_tile_for", lambda *_: None)
    monkeypatch.setattr(waves, "late_split", lambda *_: waves.LateSplit(*late))
    monkeypatch.setattr(work.Work, "schedule", schedule_long)
    case = case_for(BACKEND, [(20, 150), (1, 40), (16, 70), (32, 200)], heads=(4, 1), dtype=torch.float16)
    attention = BACKEND.build(case.spec, max_seqs=4, max_tokens=69, max_kv_len=200)
    attention.plan(case.batch(phase))
    keys = {"cache": case.cache} if phase == "decode" else {"k": case.k, "v": case.v}
    torch.testing.assert_close(attention.run(case.q, **keys), case.want(phase), atol=2e-3, rtol=2e-3)
    whole, splits = late
    assert made == [[1] * whole + [splits] * splits * (5 - whole)]
