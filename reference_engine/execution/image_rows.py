"""Adding images to a step: their features from the tower, and the positions that M-RoPE gives to and after them."""

import numpy as np
import torch
from torch import Tensor

from attnlib.reference_engine.execution.step import StepInput, spans_in
from attnlib.reference_engine.models.base import ImageRows
from attnlib.reference_engine.models.tower import Tower
from attnlib.reference_engine.scheduling.scheduler import Chunk


class ImageEncoder:
    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self._unfinished: dict[bytes, Tensor] = {}
        """The features of an image that the last step ended in. After a preemption, the tower runs again."""

    def add_to(self, step: StepInput, chunks: list[Chunk]) -> StepInput:
        if not any(chunk.sequence.spans for chunk in chunks):
            return step
        _shift_positions(step, chunks)
        known, self._unfinished = self._unfinished, {}
        rows, features, positions = [], [], []
        for span, own_rows, part in spans_in(chunks):
            assert span.image
            if span.digest not in known:
                known[span.digest] = self.tower(span.image)
            if part.stop < span.end - span.start:
                self._unfinished[span.digest] = known[span.digest]
            rows.append(torch.arange(own_rows.start, own_rows.stop))
            features.append(known[span.digest][:, part])
            if span.image.grid:
                row, column = np.divmod(np.arange(part.start, part.stop), span.image.grid[1])
                first = step.inputs[1, own_rows.start] - part.start
                positions.append(torch.from_numpy(first + np.column_stack([0 * row, row, column])))
        if not rows:
            return step
        grid = torch.cat(positions) if positions else None
        return step._replace(images=ImageRows(torch.cat(rows), torch.cat(features, dim=1), grid))


def _shift_positions(step: StepInput, chunks: list[Chunk]) -> None:
    """Under M-RoPE, an image takes only as many positions as its longer side has tokens."""
    row = 0
    for sequence, start, end, *_ in chunks:
        for span in sequence.spans:
            if span.image and span.image.grid and span.end < end:
                after = slice(row + max(span.end - start, 0), row + end - start)
                step.inputs[1, after] -= span.end - span.start - max(span.image.grid)
        row += end - start
