"""A step's chunks as plain arrays, which is all that the model, or another rank, needs to know of them."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnlib.reference_engine.scheduling.scheduler import Chunk


class StepInput(NamedTuple):
    inputs: NDArray[np.int64]
    """`[2 + tables, tokens]`: ids, positions, and each table's slots. Id `vocab_size + i` is pending token `i`."""
    query_lens: list[int]
    kv_lens: list[int]
    tables: NDArray[np.int32]
    """`[tables, sequences, pages]`."""
    rows: list[int]
    """The tokens whose logits are wanted: those that sample, in order, and then the scored ones."""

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

    @classmethod
    def dummy(cls, tokens: int, tables: int) -> "StepInput":
        """Padding: one sequence that reads one key and writes none."""
        inputs = np.zeros((2 + tables, tokens), np.int64)
        inputs[2:] = -1
        return cls(inputs, [tokens], [1], np.zeros((tables, 1, 1), np.int32), [tokens - 1])
