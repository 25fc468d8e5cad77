"""Tensor parallelism on CPU ranks, over gloo."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from unittest.mock import patch

import psutil
import pytest

import attnlib
from tests.reference_engine import models
from tests.reference_engine.models import greedy, refused, tokens_of

# It has no __main__ guard.
SCRIPT = """
import json, os, sys
from contextlib import suppress
from unittest.mock import patch
from attnlib.reference_engine import LLM, SamplingParams

llm = LLM(sys.argv[1], tensor_parallel_size=2, device="cpu", skip_tokenizer_init=True, num_pages=16)
with suppress(Exception), patch.object(llm.engine, "step", side_effect=OSError):  # all ranks must stay in step
    llm.generate({"prompt_token_ids": [1]}, use_tqdm=False)
try:
    llm.generate({"prompt_token_ids": []})
except ValueError as error:
    results = llm.generate(json.loads(sys.argv[2]), SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    with open(f"rank{os.environ.get('RANK', 0)}.json", "w") as file:
        json.dump([str(error), [result.outputs[0].token_ids for result in results]], file)
"""


@pytest.mark.parametrize(
    ("family", "launcher"),
    [("deepseek_v3", ()), ("gemma3_text", models.TORCHRUN)],
    ids=["self-started", "torchrun"],
)
def test_two_ranks_give_the_tokens_of_one(checkpoint, tmp_path, family, launcher):
    (tmp_path / "script.py").write_text(SCRIPT)
    prompts = models.prompts(3, 21, 9)
    command = [sys.executable, *launcher, "script.py", checkpoint(family), json.dumps(prompts)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    expected = ["the prompt is empty", tokens_of(models.load(checkpoint(family)).generate(prompts, greedy()))]
    assert [json.loads(path.read_text()) for path in tmp_path.glob("rank*")] == [expected] * (2 if launcher else 1)


EXITS_AT_ONCE = """
import atexit, pathlib

def gloo_threads():
    print(any("gloo_runloop" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))

atexit.register(gloo_threads)  # the first handler runs last

import torch
from attnlib.reference_engine.distributed import TPGroup, dist

group = TPGroup(dist.HashStore(), 0, 1, torch.device("cpu"), local=True)
for _ in range(20):
    group.broadcast_object("the last result")
gloo_threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of threads from /proc")
def test_gloos_threads_end_before_the_interpreter_does():
    """One that still held a tensor would abort the process."""
    done = subprocess.run([sys.executable, "-c", EXITS_AT_ONCE], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "False"]


def test_a_shared_kv_head_ctrl_c_and_a_killed_worker(tmp_path):
    models.save(tmp_path, "llama", num_key_value_heads=1, attention_bias=True, mlp_bias=True, intermediate_size=47)
    prompts, sizes = models.prompts(3, 21, 9), {"page_size": 4, "num_pages": 9, "max_num_batched_tokens": 8}
    expected = tokens_of(models.load(tmp_path).generate(prompts, greedy()))
    with closing(models.load(tmp_path, tensor_parallel_size=2, **sizes)) as llm:
        assert [(spec.num_heads, spec.num_kv_heads) for spec in llm.backends] == [(2, 1)]
        cache = llm.engine.runner.attention.caches[1]
        with (
            patch.object(cache, "write", lambda *_: signal.raise_signal(signal.SIGINT)),
            pytest.raises(KeyboardInterrupt),
        ):
            llm.generate(prompts)
        llm.engine.overlap = True
        assert tokens_of(llm.generate(prompts, greedy())) == expected

        [worker] = llm._workers.processes

        def kill(*_):
            os.kill(worker.pid, signal.SIGKILL)
            worker.wait()

        for _ in range(2):  # in the middle of a step, and ever after
            with (
                patch.object(cache, "write", kill),
                pytest.raises(attnlib.AttnlibError, match="rank 1 was killed by signal 9"),
            ):
                llm.generate(prompts)
    with refused("has been closed"):
        llm.generate(prompts)


def test_a_failed_load_leaves_no_worker(tmp_path):
    models.config("llama").save_pretrained(tmp_path)
    before = set(psutil.Process().children())
    with refused("cannot load the weights"):
        models.load(tmp_path, tensor_parallel_size=2)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("family", "settings", "options", "cause"),
    [
        ("llama", {}, {"tensor_parallel_size": 3}, "must divide the model's 4 heads"),
        ("llama", {"num_attention_heads": 6, "hidden_size": 48}, {"tensor_parallel_size": 3}, "its 2 KV heads"),
        ("gpt2", {}, {"tensor_parallel_size": 2}, r"\(gpt2\) is not one"),
        ("llama", {}, {"tensor_parallel_size": 2, "backend": attnlib.get_backend("torch")}, "backend must be a name"),
    ],
)
def test_what_cannot_be_split_is_refused_at_the_start(tmp_path, family, settings, options, cause):
    models.config(family, **settings).save_pretrained(tmp_path)
    with refused(cause):
        models.load(tmp_path, **options)
