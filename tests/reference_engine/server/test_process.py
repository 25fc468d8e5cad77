"""How the server starts and ends."""

import asyncio
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from attnlib import AttnlibError, reference_engine
from attnlib.reference_engine.server.app import create_app
from attnlib.reference_engine.server.async_engine import AsyncEngine
from attnlib.reference_engine.server.preprocess import Preprocessor
from tests import commands
from tests.reference_engine import models
from tests.reference_engine.server.servers import CONTEXT, ENDLESS, PATIENCE, error_of, events, serving, until

# The command line, with an engine whose step hangs once a file appears, and fails once it is removed.
FAILING = """
import pathlib, sys, time
from attnlib import cli
from attnlib.reference_engine.engine import Engine

switch, step = pathlib.Path(sys.argv.pop(1)), Engine.step

def failing(engine):
    if not switch.exists():
        return step(engine)
    print("stuck in a step")
    while switch.exists():
        time.sleep(0.01)
    raise RuntimeError("rank 1 is gone")

Engine.step = failing
cli.main()
"""


def test_sigterm_lets_requests_finish_on_a_server_without_weights_or_tokenizer(tmp_path):
    models.config("llama", max_position_embeddings=CONTEXT).save_pretrained(tmp_path)
    flags = "--load-format", "dummy", "--skip-tokenizer-init", "--max-num-seqs", 1, "--page-size", 16
    with serving(tmp_path, tmp_path, *flags, "--num-pages", 8200) as server, ThreadPoolExecutor() as pool:
        assert "--skip-tokenizer-init" in error_of(server.complete(prompt="text"), 400)["message"]
        with server.send({}, length=100):  # it never finishes its request, and must not keep the server alive
            with server.stream(**ENDLESS) as running:
                waiting = pool.submit(server.complete, prompt=[1, 2], max_tokens=20, logprobs=0)
                server.wait_for(2)
                server.process.terminate()
                until(lambda: not server.listens())
                assert json.loads(next(running.iter_lines()).removeprefix("data: "))["choices"][0]["token_ids"]
            [choice] = waiting.result().json()["choices"]
            assert (len(choice["token_ids"]), choice["finish_reason"]) == (20, "length")
            assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
            assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_stuck_engine_blocks_no_route_and_a_dead_one_ends_everything(tmp_path, long_model):
    switch = tmp_path / "switch"
    flags = "--page-size", 16, "--num-pages", 8200
    with serving(tmp_path, long_model, *flags, launcher=("-c", FAILING, switch)) as server, ExitStack() as stack:
        stream = stack.enter_context(server.stream(**ENDLESS))
        whole = stack.enter_context(ThreadPoolExecutor()).submit(server.complete, **ENDLESS)
        server.wait_for(2)
        switch.touch()
        until(lambda: "stuck in a step" in server.log.read_text())
        assert server.http.get("/health").status_code == 200
        assert "empty" in error_of(server.complete(prompt=""), 400)["message"]

        switch.unlink()
        cause = "the engine died: RuntimeError: rank 1 is gone"
        assert error_of(whole.result(), 503)["message"] == cause
        assert events(stream.iter_lines())[-1]["error"]["message"] == cause
        assert server.process.wait(PATIENCE) == 1
        assert server.log.read_text().splitlines()[-1] == f"attnlib: {cause}"


def test_a_worker_that_dies_while_the_server_is_idle_ends_it(tmp_path, chat_model, llm):
    with serving(tmp_path, chat_model, "--tensor-parallel-size", 2, "--num-pages", 8) as server:
        [choice] = server.complete(prompt="Once", temperature=0, max_tokens=8).json()["choices"]
        assert choice["text"] == llm.generate("Once", models.greedy())[0].outputs[0].text
        [worker] = psutil.Process(server.process.pid).children()
        worker.kill()
        assert server.process.wait(PATIENCE) == 1
        assert server.log.read_text().endswith("the worker of rank 1 was killed by signal 9\n")


def test_under_torchrun_rank_0_serves_and_all_end_with_it(tmp_path, chat_model, llm):
    launcher = *models.TORCHRUN, "-m", "attnlib"
    with serving(tmp_path, chat_model, "--tensor-parallel-size", 2, "--num-pages", 8, launcher=launcher) as server:
        ranks = psutil.Process(server.process.pid).children()
        try:
            [choice] = server.complete(prompt="Once", temperature=0, max_tokens=8).json()["choices"]
            assert choice["text"] == llm.generate("Once", models.greedy())[0].outputs[0].text
        finally:
            for rank in ranks:
                rank.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_health_and_new_requests_fail_once_the_engine_has_died(chat_model, monkeypatch):
    """In this process, since a real one closes its port too soon afterwards to be asked reliably."""
    llm = models.load(chat_model)
    monkeypatch.setattr(type(llm.engine), "step", lambda engine: 1 / 0)

    async def statuses():
        app = create_app(AsyncEngine(llm.engine, 8), Preprocessor(llm), ["tiny"], llm.max_model_len, None)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
            found = []
            for _ in range(2):
                found += [await client.get("/health"), await client.post("/v1/completions", json={"prompt": [1]})]
            return [response.status_code for response in found]

    assert asyncio.run(statuses()) == [200, 503, 503, 503]


def test_flags_reach_the_engine(monkeypatch):
    seen = {}

    def record(model, **options):
        seen.update(options)
        raise AttnlibError("far enough")

    monkeypatch.setattr(reference_engine, "LLM", record)
    options = {
        "backend": "torch",
        "dtype": "half",
        "kv_cache_dtype": "fp8",
        "max_model_len": 9,
        "tensor_parallel_size": 2,
        "gpu_memory_utilization": 0.5,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 64,
        "seed": 4,
    }
    switches = dict.fromkeys(["enforce_eager", "trust_remote_code"], True)
    flags = [f"--{name}={value}" for name, value in options.items()] + [f"--{name}" for name in switches]
    outcome = commands.run("serve", "any", "--port", 0, *(flag.replace("_", "-") for flag in flags))
    assert "far enough" in outcome.err
    assert seen.items() >= (options | switches).items()


def test_remote_code_does_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    outcome = commands.run("serve", tmp_path, "--port", 0)
    assert outcome.status == 1
    assert "trust_remote_code" in outcome.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "cannot listen on 127.0.0.1"), (["--api-key", ""], "--api-key must be"), (["--host", ""], "--host is empty")],
)
def test_a_mistake_ends_with_one_message_before_the_model_loads(flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = commands.run("serve", "./missing", "--port", taken.getsockname()[1], *flags)
    assert outcome.status == 1
    [message] = outcome.err.splitlines()
    assert cause in message


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "attnlib[server]" in commands.run("serve", "any").err
