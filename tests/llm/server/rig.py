"""Servers on loopback: the real command, and one in a thread whose tiny model can be scripted."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cached_property, partial

import anthropic
import httpx
import openai

from fucina.device import open_device
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import Shape
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.runtime import Runtime, Serving
from fucina.llm.server.app import Server, listen
from fucina.llm.server.guards import Access
from fucina.llm.server.models import Models, Served
from fucina.llm.server.service import Service
from tests.llm.text.dialects import FAMILIES, VOCABULARY

PATIENCE = 300  # seconds
HELLO = [{"role": "user", "content": "Hello"}]
TINY = Shape("tiny", 1, 64, (2, 2, 32), 64, VOCABULARY, tied=True)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Clients:
    """The official clients, which check each answer against their own types."""

    def __init__(self, url, key="none"):
        self.url = url
        self._settings = {"api_key": key, "max_retries": 0, "timeout": PATIENCE}
        self._settings["_strict_response_validation"] = True
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", **self._settings)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **self._settings)

    def status(self, index=0):
        return self.http.get("/status").json()["models"][index]

    def idle(self):
        status = self.status()
        return status["running"] + status["waiting"] == 0

    def send(self, path, body):
        """Post on a socket of its own, and return that without reading from it."""
        content = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection


@contextmanager
def command(*arguments, log, key="none"):
    """Run `fucina serve` on a free port. The clients have its `process`."""
    serve = ["serve", *map(str, arguments), "--port", "0", "--device", "cpu", "--threads", "1"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "fucina", *serve], stdout=output, stderr=output
        )
    try:
        announced = re.compile(r"Serving .* at (\S+)\n")
        wait_until(lambda: announced.search(log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        clients = Clients(announced.search(log.read_text())[1], key)
        clients.process, clients.log = process, log
        yield clients
    finally:
        process.kill()
        process.wait()


class Puppet:
    """A tiny model with random weights and a family's tokenizer. It says what it is told to."""

    def __init__(self, family="untaught", context=4096, queue=256, metadata=None, as_gpu=False):
        self.tokenizer = FAMILIES[family].tokenizer
        self._metadata = FAMILIES[family].metadata | (metadata or {})
        self._context, self._queue, self._as_gpu = context, queue, as_gpu
        self.say(None)
        self.before_step = lambda: None
        self.prompts, self.samplings = [], []
        self.device = None

    def say(self, text):
        self._starts = {}
        stop = min(self.tokenizer.stop_ids)
        self._script = None if text is None else [*self.tokenizer.encode(text), stop]

    def open(self, memory, shared):
        limits = Limits(self._context, sequences=16, memory=memory)
        self.device = open_device("cpu", 1)
        engine = random_engine(TINY, "F32", self.device, limits)
        runtime = Runtime(engine, self._metadata, Serving(queue=self._queue))
        runtime.identity |= {"artifact": "tiny"}
        runtime.on_host &= not self._as_gpu
        step, submit = engine.submit, runtime.submit
        engine.submit = lambda chunks: self._step(step, chunks)

        def noted(replies):
            self.prompts = [self.tokenizer.decode(reply.prompt) for reply in replies]
            submit(replies)

        runtime.submit = noted
        return runtime

    def _step(self, step, chunks):
        self.before_step()
        drawn, place = step(chunks)(), 0
        for chunk in (chunk for chunk in chunks if chunk.draws):
            place += len(chunk.draws)
            self.samplings = [chunk.draws[-1].sampling]
            if self._script:
                start = self._starts.setdefault(chunk.sequence, chunk.sequence.length)
                drawn[place - 1] = self._script[chunk.sequence.length - start]
        return lambda: drawn


@contextmanager
def serving(puppets, access=None, defaults=None, wait=True, mark="", **limits):
    """Serve puppets, by name, from a thread. The clients have its `server`."""
    served = [Served(name, puppet.open) for name, puppet in puppets.items()]
    service = Service(Models(served, **limits), defaults or {}, {}, mark)
    with running(partial(Server, service), access or Access(), wait) as clients:
        yield clients


@contextmanager
def running(make_server, access, wait=True):
    with listen("127.0.0.1", 0) as listener:
        server = make_server(access, listener)
        service = server.service
        thread = threading.Thread(target=server.run_until_stopped, daemon=True)
        thread.start()
        clients = Clients(server.url, access.api_key or "none")
        clients.server = server
        try:
            wait_until(lambda: not wait or service.state == "ok" or not thread.is_alive())
            yield clients
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


class Gate:
    """As a puppet's `before_step`, it holds each step until it is let through."""

    def __init__(self):
        self.arrivals = 0
        self._passes, self._open = threading.Semaphore(0), False

    def __call__(self):
        self.arrivals += 1
        assert self._open or self._passes.acquire(timeout=PATIENCE)

    def let_through(self, steps):
        self._passes.release(steps)

    def open(self):
        self._open = True
        self._passes.release()
