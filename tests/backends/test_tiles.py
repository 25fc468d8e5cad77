"""Choosing the Hopper kernel's tile for an encoder's batch."""

import pytest

import attnlib

tiles = pytest.importorskip("attnlib.backends.triton.tiles")


def choices(head_dim, **fields):
    spec = attnlib.Spec(16, head_dim, device="cpu", **{"causal": False, **fields})
    return tiles.encoder_tiles(spec, next(tile for most, tile in tiles.HOPPER.items() if head_dim <= most))


@pytest.mark.parametrize(
    ("head_dim", "images", "tokens", "consumers"),
    [
        (64, 128, 197, 4),  # one item holds all of its rows
        (64, 64, 257, 3),
        (64, 64, 577, 2),
        (64, 1, 197, 2),  # smaller items keep more of the card busy
        (72, 93, 398, 4),
        (72, 64, 577, 3),
        (96, 128, 197, 2),
        (64, 8, 2048, 3),
    ],
)
def test_the_tile_that_fits_the_images(head_dim, images, tokens, consumers):
    assert tiles.best_fit(choices(head_dim), tokens, tokens, 16 * images, 132).consumers == consumers


@pytest.mark.parametrize(
    "fields", [{"causal": True}, {"batch_invariant": True}, {"sliding_window": 64}, {"soft_cap": 30.0}], ids=str
)
def test_layers_that_keep_one_tile(fields):
    assert not choices(64, **fields)
