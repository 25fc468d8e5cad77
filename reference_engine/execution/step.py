"""A step's chunks as plain arrays, which is all that the model, or another rank, needs to know of them."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnlib.reference_engine.scheduling.scheduler import Chunk
from attnlib.reference_engine.scheduling.sequence import Span


class StepInput(NamedTuple):
    inputs: NDArray[np.int64]
    """`[2 + tables, tokens]`: ids, positions, and each table's slots. Id `vocab_size + i` is pending token `i`."""
    query_lens: list[int]
    kv_lens: list[int]
    tables: NDArray[np.int32]
    """`[tables, sequences, pages]`."""
    rows: list[int]
    """The tokens whose logits are wanted: those that sample, in order, and then the scored ones."""
    spans: NDArray[np.int64] | None = None
    """`[tokens, 2]`, if any token is in a span that sees itself whole: that span, or else the token alone."""

    @classmethod
    def of(cls, chunks: list[Chunk], page_size: int, vocab_size: int) -> "StepInput":
        query_lens, kv_lens = [chunk.end - chunk.start for chunk in chunks], [chunk.end for chunk in chunks]
        tables = np.zeros((len(chunks[0].sequence.tables), len(chunks), -(-max(kv_lens) // page_size)), np.int32)
        ids, sampled, scored = array("q"), [], []
        for i, (sequence, start, end, wanted, samples) in enumerate(chunks):
            if wanted:
                scored += [len(ids) + position - start for position in wanted]
            ids += sequence.tokens[start:end]
            if samples:
                if sequence.pending_row is not None:
                    ids.append(vocab_size + sequence.pending_row)
                sampled.append(len(ids) - 1)
            for group, table in enumerate(sequence.tables):
                tables[group, i, : len(table)] = table
        owners = np.arange(len(chunks)).repeat(query_lens)
        positions = np.arange(len(ids)) + (kv_lens - np.cumsum(query_lens))[owners]
        slots = tables[:, owners, positions // page_size].astype(np.int64) * page_size + positions % page_size
        return cls(np.concatenate([[np.asarray(ids), positions], slots]), query_lens, kv_lens, tables, sampled + scored)

    def with_spans(self, chunks: list[Chunk]) -> "StepInput":
        if not (whole := [(span, rows) for span, rows, _ in spans_in(chunks) if span.whole]):
            return self
        spans = self.inputs[1, :, None] + np.arange(2)
        for span, rows in whole:
            spans[rows] = span.start, span.end
        return self._replace(spans=spans)

    @classmethod
    def dummy(cls, tokens: int, tables: int) -> "StepInput":
        """Padding: one sequence that reads one key and writes none."""
        inputs = np.zeros((2 + tables, tokens), np.int64)
        inputs[2:] = -1
        return cls(inputs, [tokens], [1], np.zeros((tables, 1, 1), np.int32), [tokens - 1])


def spans_in(chunks: list[Chunk]) -> Iterator[tuple[Span, slice, slice]]:
    """Each span that a step touches: its rows in the step, and which of its own tokens those are."""
    row = 0
    for sequence, start, end, _, _ in chunks:
        for span in sequence.spans:
            if (first := max(start, span.start)) < (last := min(end, span.end)):
                yield span, slice(row + first - start, row + last - start), slice(first - span.start, last - span.start)
        row += end - start
