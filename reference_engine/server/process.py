"""The server process: listen, serve, and shut down after a signal or a failure of the engine."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
import time
from contextlib import suppress

import uvicorn

from attnlib import AttnlibError
from attnlib.reference_engine.llm import LLM
from attnlib.reference_engine.server.app import create_app
from attnlib.reference_engine.server.async_engine import AsyncEngine
from attnlib.reference_engine.server.chat import ChatSettings
from attnlib.reference_engine.server.preprocess import Preprocessor

GRACE_SECONDS = 5
"""Once the server is ending, how long it stays without work, and without a client that sends or reads."""

_BACKLOG = 4096
_TRAFFIC_BYTES = 2**16  # about the least that counts as sending or reading
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none reuses one as it closes


def listen(host: str, port: int) -> socket.socket:
    """Bind the port. Call it before the model loads, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise AttnlibError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit this. asyncio sets it only on those of a listener that names its protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel would take megabytes of an answer at once, and hide from `_supervise` that a slow client is reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _TRAFFIC_BYTES)
    return listener


def run(
    llm: LLM,
    listener: socket.socket,
    names: list[str],
    api_key: str | None,
    max_queue: int,
    chat: ChatSettings | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, or raise if the engine dies. Call it on the main thread."""
    # Each client takes a descriptor, and a guided one up to three, so the usual limit of 1,024 is too low.
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(_serve(llm, listener, names, api_key, max_queue, chat))
    if tp_group := llm.engine.runner.tp_group:
        tp_group.broadcast_object(None)


def follow(llm: LLM) -> None:
    """Under torchrun, run rank 0's steps until it ends. All ranks get the signal, and requests must still finish."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    llm.engine.runner.follow()


async def _serve(
    llm: LLM, listener: socket.socket, names: list[str], api_key: str | None, max_queue: int, chat: ChatSettings | None
) -> None:
    preprocessor = Preprocessor(llm, chat)
    engine = AsyncEngine(llm.engine, max_queue)
    try:
        app = create_app(engine, preprocessor, names, llm.max_model_len, api_key)
        config = uvicorn.Config(
            app, lifespan="off", ws="none", backlog=_BACKLOG, timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):
            # uvicorn raises its signal again as it returns, and the default handler would skip all cleaning up.
            signal.signal(number, server.handle_exit)
        gc.freeze()  # a full collection would otherwise stall every stream while it walks torch and transformers
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"serving {names[0]} at http://{address}:{port}", file=sys.stderr, flush=True)
        await _supervise(server, asyncio.create_task(server.serve([listener])), engine)
    finally:
        engine.thread.stop()
        gc.unfreeze()  # or Triton's objects outlive the interpreter, and nanobind prints a leak report at exit
    if engine.failure.done():
        raise AttnlibError(engine.failure.result())


async def _supervise(server: uvicorn.Server, serving: asyncio.Task[None], engine: AsyncEngine) -> None:
    """uvicorn would wait without end for a stalled client, and its own time limit would cut running requests short."""
    needed, traffic, connections = time.monotonic(), (0, 0), server.server_state.connections
    while not (serving.done() or server.force_exit) and time.monotonic() - needed < GRACE_SECONDS:
        await asyncio.wait([serving], timeout=0.1)
        if engine.failure.done():
            server.should_exit = True
        before = traffic
        if server.should_exit:
            unsent = sum(each.transport.get_write_buffer_size() for each in connections)
            traffic = engine.bodies.received // _TRAFFIC_BYTES, unsent
        if not server.should_exit or engine.queued or engine.pacer.open or traffic != before:
            needed = time.monotonic()
    if connections:
        logging.getLogger("attnlib").warning("cutting off %d clients that have not finished", len(connections))
    for connection in list(connections):
        connection.transport.abort()
    await asyncio.gather(serving, *server.server_state.tasks)
