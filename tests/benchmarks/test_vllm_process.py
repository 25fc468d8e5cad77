"""The process around a vLLM engine. A stand-in for `vllm.LLM` shows its life cycle, and computes nothing."""

import os
from contextlib import closing

import pytest

from attnlib._process import ChildLost
from attnlib.benchmarks.end_to_end.vllm_process import VllmProcess
from tests.processes import assert_ended

STAND_IN = """
import os, subprocess, sys

class LLM:
    def __init__(self, model, **options):
        self.llm_engine = self.engine_core = self
        self.pids = os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
        self.layer = {"good": "Impl"}[model]

    def collective_rpc(self, method):
        return [([self.layer], [os.environ["ATTNLIB_BACKEND"]], "NONE")]

    def shutdown(self):
        print("the engine shut down")
"""


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)


def test_it_answers_in_turn_and_leaves_no_process(capfd):
    with closing(VllmProcess({"ATTNLIB_BACKEND": "triton"}, model="good")) as engine:
        pids, layer = engine.submit(getattr, "pids"), engine.submit(getattr, "layer")
        assert engine.started.result() == (["Impl"], ["triton"], "NONE")
        assert layer.result() == "Impl"
        assert os.getpid() not in pids.result()
    assert_ended(pids.result())
    assert "the engine shut down" in capfd.readouterr().err


def test_a_failed_start_is_the_answer_to_every_call():
    with closing(VllmProcess({}, model="bad")) as engine:
        for future in (engine.started, engine.submit(getattr, "layer")):
            with pytest.raises(ChildLost, match=r"with status 1.*KeyError: 'bad'"):
                future.result()
