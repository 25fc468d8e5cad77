"""A step's chunks as plain arrays, which is all that the model, or another rank, needs to know of them."""

from array import array
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attnlib.reference_engine.models.base import ImageRows
from attnlib.reference_engine.scheduling.scheduler import Chunk
from attnlib.reference_engine.scheduling.sequence import Span

Kind: TypeAlias = Literal["causal", "spans", "drafts"]
"""What a step holds. Each kind has kernels of its own, so that plain steps pay nothing for the others."""


class StepInput(NamedTuple):
    inputs: NDArray[np.int64]
    """`[2 + tables, tokens]`: ids, positions, and each table's slots. Id `vocab_size + i` is pending token `i`."""
    query_lens: list[int]
    kv_lens: list[int]
    tables: NDArray[np.int32]
    """`[tables, sequences, pages]`."""
    rows: list[int]
    """The tokens whose logits are wanted: those that sample, in order, and then the scored or drafted ones."""
    spans: NDArray[np.int64] | None = None
    """`[tokens, 2]`, if any token is in a span that sees itself whole: that span, or else the token alone."""
    parents: NDArray[np.int64] | None = None
    """`[tokens]`, if any sequence has a draft: each token's parent among those of its own chunk."""
    images: ImageRows | None = None

    @property
    def kind(self) -> Kind:
        return "spans" if self.spans is not None else "causal" if self.parents is None else "drafts"

    @classmethod
    def of(cls, chunks: list[Chunk], page_size: int, vocab_size: int) -> "StepInput":
        query_lens, kv_lens = [chunk.end - chunk.start for chunk in chunks], [chunk.end for chunk in chunks]
        tables = np.zeros((len(chunks[0].sequence.tables), len(chunks), -(-max(kv_lens) // page_size)), np.int32)
        ids, sampled, scored, shifts = array("q"), [], [], []
        for i, (sequence, start, end, wanted, samples, draft) in enumerate(chunks):
            shifts.append(start - len(ids))  # from a token's row to its position
            if wanted:
                scored += [len(ids) + position - start for position in wanted]
            ids += sequence.tokens[start:end]
            if samples:
                if sequence.pending_row is not None:
                    ids.append(vocab_size + sequence.pending_row)
                sampled.append(len(ids) - 1)
            if draft:
                scored += range(len(ids), len(ids) + len(draft.tokens))
                ids.extend(draft.tokens)
            for group, table in enumerate(sequence.tables):
                tables[group, i, : len(table)] = table
        inputs, owners = np.empty((2 + len(tables), len(ids)), np.int64), np.arange(len(chunks)).repeat(query_lens)
        inputs[0], inputs[1] = ids, np.arange(len(ids)) + np.array(shifts)[owners]
        pages, offsets = np.divmod(inputs[1], page_size)
        inputs[2:] = tables[:, owners, pages].astype(np.int64) * page_size + offsets
        return cls(inputs, query_lens, kv_lens, tables, sampled + scored)

    def with_spans(self, chunks: list[Chunk]) -> "StepInput":
        if not (whole := [(span, rows) for span, rows, _ in spans_in(chunks) if span.whole]):
            return self
        spans = self.inputs[1, :, None] + np.arange(2)
        for span, rows in whole:
            spans[rows] = span.start, span.end
        return self._replace(spans=spans)

    def with_drafts(self, chunks: list[Chunk]) -> "StepInput":
        """A node's keys go to the next free slot, but its position follows from its depth."""
        if not any(chunk.draft for chunk in chunks):
            return self
        inputs, parents = self.inputs.copy(), list[int]()
        for chunk, length in zip(chunks, self.query_lens, strict=True):
            known = length - len(chunk.draft.tokens) if chunk.draft else length
            parents += range(-1, known - 1)
            if draft := chunk.draft:
                row = len(parents)
                inputs[1, row : row + len(draft.tokens)] = inputs[1, row - 1] + draft.depths
                parents += [known + parent for parent in draft.parents]
        return self._replace(inputs=inputs, parents=np.array(parents))

    @classmethod
    def dummy(cls, tokens: int, tables: int, kind: Kind = "causal") -> "StepInput":
        """Padding: one sequence that reads one key and writes none."""
        inputs = np.zeros((2 + tables, tokens), np.int64)
        inputs[2:] = -1
        parents = np.arange(-1, tokens - 1) if kind == "drafts" else None
        return cls(inputs, [tokens], [1], np.zeros((tables, 1, 1), np.int32), [tokens - 1], parents=parents)


def spans_in(chunks: list[Chunk]) -> Iterator[tuple[Span, slice, slice]]:
    """Each span that a step touches: its rows in the step, and which of its own tokens those are."""
    row = 0
    for sequence, start, end, *_ in chunks:
        for span in sequence.spans:
            if (first := max(start, span.start)) < (last := min(end, span.end)):
                yield span, slice(row + first - start, row + last - start), slice(first - span.start, last - span.start)
        row += end - start
