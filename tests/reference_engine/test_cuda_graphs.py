"""Steps padded to their graphs. Without a GPU, a replay is the same call made again on the same buffers."""

from contextlib import nullcontext

import pytest
import torch

from attnlib.reference_engine.execution import cuda_graphs
from tests.reference_engine import models

pytest.importorskip("triton")


@pytest.mark.parametrize("family", ["gemma2", "qwen3"])
def test_padded_steps_give_the_tokens_of_transformers(checkpoint, monkeypatch, family):
    gpu = torch.cuda.is_available()
    monkeypatch.setattr(cuda_graphs, "_MIXED_SIZES", [6])
    monkeypatch.setattr(cuda_graphs, "_MAX_PADDING", 4)
    options = {"device": "cuda" if gpu else "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 12}
    llm = models.load(checkpoint(family), backend="triton", **options)
    runner, kinds = llm.engine.runner, set()
    if not gpu:
        monkeypatch.setattr(cuda_graphs, "_capturing", lambda device: nullcontext(lambda call: call))
        runner.capture(12)
    run = runner.graphs.run

    def recording(step):
        rows = run(step)
        if rows is not None:  # which lets the backend find shared prefixes
            assert all(each._current.plan.host_page_table is not None for each in runner.attention.attentions.values())
        kinds.add((step.inputs.shape[1], max(step.query_lens) > 1, rows is not None))
        return rows

    runner.graphs.run = recording
    judge = models.judge(checkpoint(family))
    models.assert_greedy_like(judge, llm, (2, 3, 11, 1, 5), (2, 5, 4, 1, 3))
    models.assert_greedy_like(judge, llm, [4], [1])
    assert {(12, True, True), (4, True, True), (7, True, False), (3, False, True)} <= kinds
