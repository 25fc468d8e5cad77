"""Paths of the sm90 kernels that only large batches, or particular scores, take."""

import pytest
import torch

import attnlib
from attnlib.hardware import hardware_of
from tests.cases import DEVICE, Case, assert_close, assert_lse_close

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(hardware_of(torch.device(DEVICE)).arch != "sm90", reason="needs a Hopper GPU"),
]

BACKEND = attnlib.get_backend("triton")
LAYERS = {
    "d64": {"head_dim": 64},
    "d64 encoder": {"head_dim": 64, "causal": False},
    "d72": {"head_dim": 72},
    "d80 capped": {"head_dim": 80, "soft_cap": 30.0},
    "d104": {"head_dim": 104, "sinks": True},
    "d128": {"head_dim": 128},
    "d128 fp8": {"head_dim": 128, "kv_dtype": torch.float8_e4m3fn},
    "d192 with 128": {"head_dim": 192, "head_dim_v": 128},
    "d256": {"head_dim": 256},
}


def planned(case):
    """The case's attention, once it has run rightly twice, and its kernel."""
    attention = BACKEND.build(case.spec, max_seqs=len(case.kv_lens), max_tokens=len(case.q), max_kv_len=2**14)
    return attention, replanned(attention, case)


def replanned(attention, case):
    attention.plan(case.batch())
    out, lse = attention.run(case.q, case.cache, return_lse=True, **case.tensors)
    want, want_lse = case.run(attnlib.get_backend("reference"), "decode", return_lse=True)
    assert_close(out, want)
    assert_lse_close(lse, want_lse, case.spec.dtype)
    assert torch.equal(attention.run(case.q, case.cache, return_lse=True, **case.tensors)[0], out)
    return attention._current.kernel


@pytest.mark.parametrize("layer", LAYERS)
def test_whole_tiles_and_then_split_ones(layer):
    from attnlib.backends.triton import tiles, work

    fields = {"heads": (8, 2), "dtype": torch.bfloat16, "gain": 1.5, **LAYERS[layer]}
    spec = Case([], **fields).spec
    queries = tiles.hopper_tile_for(spec, True).block_m // 4
    first = (work.num_sms(spec.device) // 2 - 1) * queries - 3  # so that the second sequence has tiles of both kinds
    _, kernel = planned(Case([(first, first + 4500), (6 * queries, 5001), (2 * queries + 1, 4700)], **fields))
    items, queue = kernel.long._queue[:2]
    splits = items[: queue[0], 6].tolist()
    assert splits[0] == 1 < splits[-1]


@pytest.mark.parametrize("layer", ["d64", "d72", "d128", "d256", "d512"])
@pytest.mark.parametrize("start", [-3000, -40, 0, 3000])
@pytest.mark.parametrize("rise", [-4, 4, 4.3, 200])
def test_one_key_raises_the_maximum_in_each_tile(layer, start, rise):
    """The lazy maximum follows a rise of 4.16. Each tile's largest score is in another column, and so another lane."""
    fields = LAYERS.get(layer, {"head_dim": 512})
    case = Case([(40, 2000)], heads=(8, 2), dtype=torch.bfloat16, scale=1.0, causal=True, **fields)
    peaks = torch.arange(0, 2000, 131)
    case.q.zero_(), case.k.zero_()
    case.q[..., 0], case.q[::2, :, 1], case.k[..., 0] = 1, 1, start
    case.k[peaks, :, 1] = (rise * torch.arange(len(peaks))[:, None]).to(case.k)
    case.write()
    assert_close(case.run(BACKEND, "decode"), case.want("decode"))


def test_one_attention_changes_tiles_with_its_batches():
    fields = {"heads": (8, 2), "dtype": torch.bfloat16, "head_dim": 128}
    attention, _ = planned(Case([(50, 60)] * 3, **fields))
    batches = [(4, 3000), (1, 9)], [(5, 3000), (1, 130), (8, 5)], [(8, 700), (9, 700)], [(8, 129)]
    assert [replanned(attention, Case(x, **fields)).short.tile.block_m for x in batches] == [16, 32, 16, 32]


@pytest.mark.parametrize("head_dim", [64, 72])
def test_an_encoder_changes_tiles_with_its_images(head_dim):
    """The large batches give each multiprocessor several items, and some consumers no rows."""
    fields = {"heads": (8, 8), "dtype": torch.bfloat16, "head_dim": head_dim, "causal": False, "gain": 1.5}
    attention, _ = planned(Case([(400, 400)] * 66, **fields))
    batches = [(197, 197)] * 66, [(257, 257)] * 66, [(197, 197)], [(n, n + n % 7) for n in range(256, 0, -4)]
    batches += ([(200, 2048), (50, 7)],)
    assert [replanned(attention, Case(x, **fields)).long.tile.consumers for x in batches] == [4, 3, 2, 4, 3]
