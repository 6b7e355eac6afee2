"""`fucina serve` as a process: its flags, its signals, and what it costs over time."""

import json
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import fucina
from fucina.llm.sources import registry
from tests.homes import own_home
from tests.llm.checkpoints import tiny_checkpoint
from tests.llm.server.requests import SOUND, mutated
from tests.llm.server.rig import HELLO, PATIENCE, command, wait_until

CHAT = "/v1/chat/completions"
CONTEXT = 4096


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint("llama", folder, max_position_embeddings=CONTEXT)
    return fucina.compile(folder, folder / "tiny.gguf")


def test_registered_models_a_template_idleness_and_sigterm(artifact, tmp_path, monkeypatch):
    own_home(monkeypatch, tmp_path / "home")
    for name in ("anvil", "tongs"):
        registry.register(name, registry.Entry(str(artifact)))
    registry.register("absent", registry.Entry(str(tmp_path / "moved.gguf")))
    template = tmp_path / "chat.jinja"
    template.write_bytes("{% if messages %}\r\n{{ word }}{% endif %}\r\n".encode("utf-8-sig"))
    flags = ("--chat-template", template, "--chat-template-kwargs", '{"word": "Hello world"}')
    with command(*flags, "--max-tokens", 2, log=tmp_path / "log") as server:
        listed = [(model.id, model.context_length) for model in server.openai.models.list()]
        assert listed == [("anvil", CONTEXT), ("tongs", CONTEXT)]
        assert "absent is not served." in server.log.read_text()
        request = {"model": "tongs", "messages": HELLO, "ignore_eos": True}
        usage = server.http.post(CHAT, json=request).json()["usage"]
        expected = len(fucina.load_tokenizer(artifact).encode("Hello world"))
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (expected, 2)

        process = psutil.Process(server.process.pid)
        time.sleep(0.2)
        before = sum(process.cpu_times()[:2])
        time.sleep(1)
        assert sum(process.cpu_times()[:2]) - before < 0.05

        request |= {"max_tokens": 3000, "stream": True, "stream_options": {"include_usage": True}}
        with server.http.stream("POST", CHAT, json=request) as response:
            server.process.send_signal(signal.SIGTERM)
            *_, last, done = filter(None, response.iter_lines())
        assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 3000
        assert done == "data: [DONE]"
        assert server.process.wait(PATIENCE) == 0
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "Give --api-key, or --no-api-key"),
        (["--port", "TAKEN"], "Could not listen on port"),
        (["--port", "0"], "missing could not be loaded"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, arguments, message):
    (model := tmp_path / "missing.gguf").write_bytes(b"GGUF")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [a.replace("TAKEN", str(taken.getsockname()[1])) for a in arguments]
        serve = [sys.executable, "-m", "fucina", "serve", model, "--device", "cpu", *arguments]
        result = subprocess.run(serve, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def one_of_a_mix(server, number):
    """A fifth are dropped midway, and a fifth malformed. Return the status, if it was read."""
    chance = random.Random(number)
    path = chance.choice(list(SOUND))
    request = SOUND[path] | {"model": "tiny", "stream": chance.random() < 0.5, "seed": number}
    if chance.random() < 0.5:
        text = " ".join(chance.choices(("iron", "coal", "é", "fire"), k=chance.randrange(1, 300)))
        own = {"prompt": text} if path == "/v1/completions" else {"input": text}
        request = {"messages": [{"role": "user", "content": text}], "max_tokens": 20, **own}
        request |= {"stream": chance.random() < 0.5, "temperature": 1, "store": False}
    if number % 5 == 0:
        longer = {name: 2000 for name in request if name.startswith("max_")}
        with server.send(path, request | longer | {"ignore_eos": True}) as connection:
            connection.recv(500) if request["stream"] else time.sleep(chance.random() / 50)
        return None
    content = json.dumps(request)
    if number % 5 == 1:
        content = chance.choice([content[:-9], json.dumps(mutated(request, chance))])
    response = server.http.post(path, content=content)
    assert response.status_code == 200 or number % 5 == 1, response.text
    assert "server_error" not in response.text
    assert "api_error" not in response.text
    return response.status_code


@pytest.mark.slow
def test_two_thousand_mixed_requests_leave_nothing_behind(artifact, tmp_path):
    with command(artifact, log=tmp_path / "log") as server, ThreadPoolExecutor(16) as pool:
        process = psutil.Process(server.process.pid)

        def run(first, count):
            """Return the memory beside the pool of keys and values, whose size is planned."""
            codes = set(pool.map(lambda n: one_of_a_mix(server, n), range(first, first + count)))
            assert codes <= {None, 200, 400, 404}
            wait_until(server.idle)
            return process.memory_info().rss - server.status()["memory"]["kv_touched_bytes"]

        sizes = [run(0, 1000), run(1000, 1000), run(2000, 1000)]
        print("Megabytes after each thousand:", [round(size / 1e6, 1) for size in sizes])
        assert sizes[-1] - sizes[0] < 8e6
        server.http.close()
        wait_until(lambda: len(process.net_connections()) == 1)
    assert "Warning" not in server.log.read_text()
