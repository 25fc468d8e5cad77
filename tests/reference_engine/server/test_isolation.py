"""One client against the others."""

import asyncio
import http.client
import json
import select
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnlib.reference_engine import StructuredOutputsParams
from attnlib.reference_engine.server import bodies, compiling, pacing
from attnlib.reference_engine.server.protocol import ApiError
from attnlib.reference_engine.text.constraints import source_of
from attnlib.reference_engine.text.grammar import GrammarCompiler
from tests.reference_engine.server.servers import PATIENCE, error_of, serving, until
from tests.reference_engine.test_grammar_processes import AMBIGUOUS, SLOW_SCHEMA, runs

pytestmark = pytest.mark.forks

GUIDED = {"prompt": "a", "stop_token_ids": [256]}
# The command line, with budgets that no test outlasts, and a short grace at the end.
PATIENT = """
from attnlib import cli
from attnlib.reference_engine.server import compiling, process

compiling.BUDGET = compiling.BUDGET._replace(seconds=1000, mib=4096)
process.GRACE_SECONDS = 2
cli.main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    with serving(tmp_path_factory.mktemp("server"), long_model, "--page-size", 16, "--num-pages", 8200) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def patient(tmp_path_factory, long_model):
    flags = "--page-size", 16, "--num-pages", 8200
    with serving(tmp_path_factory.mktemp("patient"), long_model, *flags, launcher=("-c", PATIENT)) as server:
        yield server


def descendants(server):
    return set(psutil.Process(server.process.pid).children(recursive=True))


def others_are_served(server, regex):
    assert server.complete(prompt="a", max_tokens=1).status_code == 200
    assert server.complete(**GUIDED, guided_regex=regex).json()["choices"][0]["text"] == regex


@pytest.mark.parametrize("regex", ["b" + "a?" * 15_000, "b" + "a?" * 100_000], ids=["30 KB", "200 KB"])
def test_a_costly_regex_is_refused(server, regex):
    message = error_of(server.complete(**GUIDED, guided_regex=regex), 400)["message"]
    assert "it needs more than" in message or "too many expressions" in message  # whichever limit it meets first
    others_are_served(server, "ok")
    assert server.every_page_comes_back()


def test_compiling_has_the_servers_budget(server):
    message = error_of(server.complete(**GUIDED, guided_json=SLOW_SCHEMA), 400)["message"]
    assert message == "the JSON schema cannot be compiled: it needs more than 1 s of processor time"


def test_slow_compiles_delay_no_one_and_end_with_their_clients(patient):
    others_are_served(patient, "first")
    before = descendants(patient)
    with ExitStack() as stack:
        clients = [stack.enter_context(patient.send(GUIDED | {"guided_json": SLOW_SCHEMA})) for _ in range(8)]
        others_are_served(patient, "second")

        def slow():
            with suppress(psutil.NoSuchProcess):
                return [each for each in descendants(patient) - before if each.cpu_times().user > 0.2]

        working = until(lambda: len(found := slow() or []) == compiling.MAX_SLOW and found)
        others_are_served(patient, "third")
        assert select.select(clients, [], [], 0)[0] == []
    until(lambda: not any(map(runs, working)))
    until(lambda: patient.metrics().get("requests_total:499") == 8)
    until(lambda: len(descendants(patient)) == 1 + 3)  # the first process, and the three cached grammars


def test_slow_masks_delay_no_one_and_end_with_their_client(patient):
    before = descendants(patient)
    with patient.send(GUIDED | {"guided_grammar": AMBIGUOUS, "max_tokens": 5000, "logit_bias": {"256": -100}}):
        new = until(lambda: len(found := descendants(patient) - before) >= 2 and found)
        [process] = [each for each in new if each.parent() in new]
        process.suspend()
        try:
            others_are_served(patient, "fourth")
            assert patient.wait_for(1)
        finally:
            process.resume()
    until(lambda: not runs(process))
    assert patient.every_page_comes_back()


def test_sigterm_finishes_an_answer_that_is_read_steadily(patient):
    """It ends that server, so it comes after the other tests that use it."""
    body = {"prompt": "a" * 1100, "echo": True, "max_tokens": 0, "logprobs": 20, "n": 18}
    with patient.send(body) as connection, closing(http.client.HTTPResponse(connection)) as response:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        response.begin()
        helpers, data, size = descendants(patient), b"", response.length
        assert size > 11e6
        patient.process.terminate()
        while part := response.read(2**16):
            data += part
            time.sleep(0.1 if len(data) < 3e6 else 0)  # for more than twice the grace
    assert (len(data), len(json.loads(data)["choices"])) == (size, 18)
    assert patient.process.wait(PATIENCE) == 0
    until(lambda: not any(map(runs, helpers)))


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"])
@pytest.mark.parametrize(
    ("item", "limit", "unit"),
    [
        (b"[],", bodies.MAX_CONTAINERS, "arrays and objects"),
        (b"[", bodies.MAX_CONTAINERS, "arrays and objects"),
        (b'"",', bodies.MAX_STRINGS, "strings"),
        (b"0,", bodies.MAX_VALUES, "values"),
    ],
)
def test_a_body_of_too_many_values_is_refused_before_it_has_arrived(server, route, item, limit, unit):
    with closing(http.client.HTTPConnection(*server.address, timeout=PATIENCE)) as client:
        headers = server.options["headers"] | {"Content-Type": "application/json", "Content-Length": 2**24}
        client.request("POST", route, b'{"guided_json": [' + item * limit, headers)
        response = client.getresponse()
        assert (response.status, f"{limit} {unit}" in response.read().decode()) == (413, True)


@pytest.mark.parametrize("lists", [bodies.MAX_CONTAINERS + 1, 2**21], ids=["at its end", "early"])
def test_a_connection_serves_on_after_its_body_was_refused(server, lists):
    with closing(http.client.HTTPConnection(*server.address, timeout=PATIENCE)) as client:
        headers = server.options["headers"] | {"Content-Type": "application/json"}
        for body, status in (b"[]," * lists, 413), (b'{"prompt": "a", "max_tokens": 1}', 200):
            client.request("POST", "/v1/completions", body, headers)
            response = client.getresponse()
            assert (response.status, bool(json.load(response))) == (status, True)


def test_brackets_in_text_are_not_values(server):
    assert server.complete(prompt="a", max_tokens=1, user='[{,"\\' * bodies.MAX_STRINGS).status_code == 200


TEXT = st.text('"\\[{,a', max_size=6)
JSON = st.recursive(TEXT | st.integers(), lambda each: st.lists(each) | st.dictionaries(TEXT, each), max_leaves=12)


def counts(value):
    """Containers, strings and commas."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str)), 0
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return tuple(map(sum, zip((1, 0, max(len(value) - 1, 0)), *map(counts, inner), strict=True)))


@settings(derandomize=True, deadline=None, database=None)
@given(JSON, st.integers(1, 9))
def test_values_are_counted_however_the_body_is_cut(value, size):
    data, counter = json.dumps(value).encode(), bodies.ValueCounter()
    for start in range(0, len(data), size):
        counter.add(data[start : start + size])
    assert (counter.containers, counter.strings, counter.commas) == counts(value)


def test_large_work_leaves_small_work_its_threads_and_ends_when_cancelled():
    started, ended = threading.Semaphore(0), []

    def endless():
        started.release()
        try:
            while True:
                time.sleep(0.001)
                pacing.pause()
        finally:
            ended.append(True)

    async def run():
        pacer = pacing.Pacer(lambda: True)
        large = [asyncio.create_task(pacer.run(endless, pacing.LARGE + 1)) for _ in range(64)]
        assert await pacer.run(lambda: started.acquire(timeout=PATIENCE), pacing.LARGE)
        assert not ended
        for task in reversed(large):  # the running one last, or its thread could start one that still waits
            task.cancel()
            await asyncio.wait([task])
        assert await pacer.run(lambda: len(ended), pacing.LARGE + 1) == 1

    asyncio.run(run())


def test_grammars_in_use_are_limited_in_number(llm, monkeypatch):
    monkeypatch.setattr(compiling, "MAX_HELD", 2)

    async def run(compiler):
        queue = compiling.CompileQueue(compiler, pacing.Pacer(lambda: False))
        a, b, c = (source_of(StructuredOutputsParams(regex=each)) for each in "abc")
        first, _ = await queue.compile(a), await queue.compile(b)
        with pytest.raises(ApiError, match="no room") as refusal:
            await queue.compile(c)
        assert (refusal.value.status, await queue.compile(a)) == (429, first)

    with closing(GrammarCompiler(llm.engine.tokenizer, llm.engine.vocab_size)) as compiler:
        asyncio.run(run(compiler))
