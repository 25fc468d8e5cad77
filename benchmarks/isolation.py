"""What one client's heavy requests cost 50 ordinary ones, on a server that this starts on loopback.

python -m attnlib.benchmarks.isolation [--model MODEL] [--seconds 10]

The default model is tiny and random, since a short step shows a delay most clearly. The exit status is 1 if a heavy
input more than doubles the ordinary clients' slowest time per token.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

CLIENTS, TOKENS, MOST = 50, 32, 2.0
_HOST = "127.0.0.1"


class Heavy(NamedTuple):
    """Clients that send one request again and again."""

    body: dict[str, object]
    clients: int = 1
    leaves_after: float | None = None
    read_pause: float = 0
    """Seconds between the pieces of the answer that it takes."""


class Result(NamedTuple):
    per_token: float
    """Of the slowest ordinary request, from sending it to its last token."""
    health: float
    peak_mib: float
    outcomes: Counter[str]


def heavy_inputs() -> dict[str, Heavy]:
    scored = {"prompt": list(range(3, 253)) * 2, "echo": True, "max_tokens": 0, "logprobs": 20, "n": 40}
    return {
        "Six regexes of 30 KB, whose clients leave": Heavy({"guided_regex": "b" + "a?" * 15_000}, 6, leaves_after=0.5),
        "The same, whose clients stay": Heavy({"guided_regex": "b" + "a?" * 15_000}, 6),
        "A regex of 200 KB": Heavy({"guided_regex": "b" + "a?" * 100_000}),
        "An ambiguous grammar": Heavy(
            {"guided_grammar": "start: s\ns: s s | /[a-z ]/", "max_tokens": 200, "logit_bias": {"2": -100}}
        ),
        "A schema of 16 MiB of empty lists": Heavy({"guided_json": {"enum": [[]] * (2**24 // 3 - 100)}}),
        "A large answer, read steadily": Heavy(scored, read_pause=0.01),
    }


def _request(body: dict[str, object]) -> bytes:
    data = json.dumps({"prompt": "Once upon a time"} | body, separators=(",", ":")).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


async def _exchange(port: int, request: bytes, read_pause: float = 0) -> tuple[int, bytes]:
    """The status and the body. An HTTP library would take more of the processors from the server."""
    reader, writer = await asyncio.open_connection(_HOST, port)
    try:
        for start in range(0, len(request), 2**16):
            writer.write(request[start : start + 2**16])
            await writer.drain()
            await asyncio.sleep(0)
        head = await reader.readuntil(b"\r\n\r\n")
        length, body = re.search(rb"content-length: (\d+)", head), bytearray()
        while len(body) < int(length[1]) if length else not body.endswith(b"0\r\n\r\n"):
            if not (part := await reader.read(2**16)):
                raise ConnectionError("the server cut an answer off")
            body += part
            await asyncio.sleep(read_pause)
        return int(head.split()[1]), bytes(body)
    finally:
        writer.transport.abort()


def _mib(server: psutil.Process) -> float:
    """The server's memory, with what its grammar processes hold beyond the pages that they share."""
    total = server.memory_info().rss
    for child in server.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return float(total / 2**20)


async def measure(server: psutil.Process, port: int, heavy: Heavy | None, seconds: float) -> Result:
    per_token, health, memory, outcomes = list[float](), list[float](), list[float](), Counter[str]()
    heavy_request = _request(heavy.body) if heavy else b""
    deadline = time.monotonic() + seconds

    async def timed(request: bytes, times: list[float], tokens: int = 0) -> None:
        while (start := time.monotonic()) < deadline:
            status, body = await _exchange(port, request)
            if status != 200 or (tokens and b'"completion_tokens":%d,' % tokens not in body):
                raise RuntimeError(f"an ordinary request failed with status {status}: {body[-300:]!r}")
            times.append((time.monotonic() - start) / (tokens or 1))
            await asyncio.sleep(0 if tokens else 0.05)

    async def burden(heavy: Heavy) -> None:
        while time.monotonic() < deadline:
            try:
                status, body = await asyncio.wait_for(
                    _exchange(port, heavy_request, heavy.read_pause), heavy.leaves_after
                )
                outcomes[f"{status} of {len(body) / 1e6:.0f} MB" if len(body) > 1e6 else str(status)] += 1
            except TimeoutError:
                outcomes["left"] += 1

    async def watch_memory() -> None:
        while time.monotonic() < deadline:
            memory.append(await asyncio.to_thread(_mib, server))
            await asyncio.sleep(0.2)

    async with asyncio.TaskGroup() as group:
        for i in range(CLIENTS):  # every tenth is guided, since those share the most with the heavy ones
            own: dict[str, object] = {"ignore_eos": True} if i % 10 else {"guided_regex": "[a-z ]{1000}"}
            stream = {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
            group.create_task(timed(_request(own | stream), per_token, TOKENS))
        group.create_task(timed(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n", health))
        group.create_task(watch_memory())
        for _ in range(heavy.clients if heavy else 0):
            assert heavy
            group.create_task(burden(heavy))
    return Result(max(per_token), max(health), max(memory), outcomes)


def _save_tiny_model(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += map("".join, product(ascii_lowercase, repeat=2))  # a mask takes longer with tokens of several letters
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)  # type: ignore[no-untyped-call]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    AutoConfig.for_model("llama", vocab_size=len(words), **sizes).save_pretrained(folder)


@contextmanager
def serving(model: str | None) -> Iterator[tuple[psutil.Process, int]]:
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [sys.executable, "-m", "attnlib", "serve", model or folder, "--host", _HOST, "--port", "0"]
        if model is None:
            _save_tiny_model(Path(folder))
            command += ["--load-format", "dummy"]
        with subprocess.Popen([*command, "--max-model-len", "1024"], stdout=output, stderr=output) as server:
            try:
                while not (found := re.search(r" at http://\S+:(\d+)\n", log.read_text())):
                    if server.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.1)
                yield psutil.Process(server.pid), int(found[1])
            finally:
                server.kill()


def main(model: str | None, seconds: float) -> bool:
    """Print a table, and return whether every heavy input stayed within `MOST`."""
    with serving(model) as (server, port):
        asyncio.run(measure(server, port, None, seconds / 2))  # to warm up
        results = {
            name: asyncio.run(measure(server, port, heavy, seconds))
            for name, heavy in {"Nothing": None, **heavy_inputs(), "Nothing, afterwards": None}.items()
        }
    alone = results["Nothing"].per_token
    print("| Beside them | Slowest ms per token | Ratio | Slowest `/health`, ms | Peak MiB | Its answers |")
    print("|---|---|---|---|---|---|")
    for name, (per_token, health, mib, outcomes) in results.items():
        answers = ", ".join(f"{outcome} ({count})" for outcome, count in outcomes.items())
        print(
            f"| {name} | {per_token * 1e3:.1f} | {per_token / alone:.2f} | {health * 1e3:.0f} | {mib:.0f} | {answers} |"
        )
    return all(result.per_token <= MOST * alone for result in results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a name or a folder")
    parser.add_argument("--seconds", type=float, default=10, help="for each input")
    sys.exit(not main(**vars(parser.parse_args())))
