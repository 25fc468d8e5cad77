"""Real server processes on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 240  # seconds; it only keeps a broken server from hanging the tests
KEY = "open-sesame"
CONTEXT = 2**17
ENDLESS = {"prompt": [5], "max_tokens": CONTEXT - 1, "ignore_eos": True}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def events(lines):
    """The JSON of a stream, which must end as OpenAI's do."""
    *data, last = [line.removeprefix("data: ") for line in lines if line]
    assert last == "[DONE]"
    return [json.loads(each) for each in data]


def error_of(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        found = until(lambda: re.search(r" at (http://(\S+):(\d+))\n", log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.url, self.address = found[1], (found[2], int(found[3]))
        self.options = {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {KEY}"},
            "timeout": PATIENCE,
            "trust_env": False,
        }
        self.http = httpx.Client(**self.options)
        client = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=client)

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)

    def stream(self, **body):
        return self.http.stream("POST", "/v1/completions", json=body | {"stream": True})

    def send(self, body, length=None):
        """A connection that has sent a request, or the start of a longer one, and reads nothing."""
        data = json.dumps(body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection = socket.create_connection(self.address, PATIENCE)
        connection.sendall(head.encode() + data)
        return connection

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples]
        return {":".join([s.name.removeprefix("attnlib_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, sequences):
        """The metrics, once the engine holds so many."""

        def reached():
            now = self.metrics()
            return now["sequences_running"] + now["sequences_waiting"] == sequences and now

        return until(reached)

    def every_page_comes_back(self):
        return until(lambda: (now := self.wait_for(0))["pages_free"] == now["pages"] > 0)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.address) == 0


@contextmanager
def serving(folder, model, *flags, launcher=("-m", "attnlib")):
    log, model = folder / "server.log", model if isinstance(model, list) else [model]
    command = [sys.executable, *launcher, "serve", *model, "--port", 0, "--api-key", KEY, *flags]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(map(str, command), stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            server = Server(process, log)
            with server.http, server.openai:
                yield server
        finally:
            process.kill()
