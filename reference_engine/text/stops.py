"""Finding stop strings, both in the text that is returned and, as transformers does, with its special tokens in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Stop(NamedTuple):
    """A match, by its positions in the returned text. The one that ends first sorts first."""

    end: int
    start: int
    string: str


def find_stop(
    stops: Sequence[str], text: str, changed: int, skipped: Sequence[tuple[int, str]], just_skipped: bool
) -> Stop | None:
    """The first match that ends in what is new: `text` from `changed` on, or the last of `skipped` if `just_skipped`.

    `skipped` holds the special tokens that `text` leaves out, each after its position.
    """
    reach = max(map(len, stops))
    begin = max(changed - reach + 1, 0)
    found = list(_matches(stops, text, changed))
    if skipped and skipped[-1][0] >= begin:
        whole, positions = "", list[int]()
        for at, name in (each for each in skipped[-reach:] if each[0] >= begin):
            whole += text[begin:at] + name
            positions += [*range(begin, at), *[at] * len(name)]
            begin = at
        whole += text[begin:]
        positions += range(begin, len(text) + 1)
        if just_skipped:
            old = len(whole) - len(text[begin:]) - len(skipped[-1][1])
        else:
            old = positions.index(changed + 1) - 1 if changed < len(text) else len(whole)
        found += [Stop(positions[end], positions[start], stop) for end, start, stop in _matches(stops, whole, old)]
    return min(found, default=None)


def _matches(stops: Sequence[str], text: str, old: int) -> Iterator[Stop]:
    """The first match of each stop string that ends after `old` characters."""
    for stop in stops:
        if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0:
            yield Stop(start + len(stop), start, stop)
