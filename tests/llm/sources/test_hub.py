"""Hub ids, against a small hub of our own on the loopback interface, through the real client."""

import hashlib
import json
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from fucina.errors import CapacityError, InputError, StorageError, UnsupportedError
from fucina.llm.artifact import compile_artifact, open_artifact, preview_artifact
from fucina.llm.sources import load_tokenizer
from tests.llm.checkpoints import edit_json, tiny_checkpoint

MODEL = "smith/tiny"
COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        hub.requests += 1
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        name = path.rpartition("/")[2]
        if MODEL not in path:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(rows).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.gated:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.reply(206, files[name][first : last + 1])
        else:
            if self.command == "GET":
                hub.downloaded.add(name)
            self.reply(200, files[name], {"ETag": digest(files[name]), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def resolve_loopback_only(resolve, host, *arguments, **options):
    if host != "127.0.0.1":
        pytest.fail(f"the client was about to call {host}, and not the test's hub")
    return resolve(host, *arguments, **options)


def weights_among(names):
    return {name for name in names if name.endswith((".safetensors", ".bin"))}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(folder=tmp_path / "repository", downloaded=set(), requests=0, gated=False)
    hub.model = tiny_checkpoint("llama", hub.folder)
    (hub.folder / "pytorch_model.bin").write_bytes(b"the same weights, pickled")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = hub
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(socket, "getaddrinfo", partial(resolve_loopback_only, socket.getaddrinfo))
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path / "home"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield hub
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("sharded", [False, True])
def test_a_hub_id_gives_the_bytes_of_its_folder_and_a_warm_start_calls_no_hub(
    hub, tmp_path, sharded
):
    if sharded:
        (hub.folder / "model.safetensors").unlink()
        hub.model.save_pretrained(hub.folder, max_shard_size="200kB")
    expected = compile_artifact(hub.folder, tmp_path / "local.gguf").read_bytes()
    assert open_artifact(MODEL).path.read_bytes() == expected
    assert weights_among(hub.downloaded) == {file.name for file in hub.folder.glob("*.safetensors")}
    hub.requests = 0
    assert open_artifact(MODEL).path.read_bytes() == expected
    assert hub.requests == 0


def test_previews_and_tokenizers_download_no_weights(hub):
    assert preview_artifact(MODEL).tensors == preview_artifact(hub.folder).tensors
    assert load_tokenizer(MODEL).encode("<|im_start|>") == [1]
    assert not weights_among(hub.downloaded)


@pytest.mark.parametrize(
    "change", [{"model_type": "mamba"}, {"hidden_act": "relu"}, {"num_hidden_layers": 1}], ids=str
)
def test_an_unsupported_model_is_refused_before_its_weights(hub, change):
    edit_json(hub.folder / "config.json", **change)
    with pytest.raises(UnsupportedError, match=MODEL):
        open_artifact(MODEL)
    assert not weights_among(hub.downloaded)


def test_too_little_memory_or_disk_is_refused_before_the_weights(hub, monkeypatch):
    def refuse(blueprint):
        raise CapacityError("too little memory")

    with pytest.raises(CapacityError, match="too little memory"):
        open_artifact(MODEL, admit=refuse)
    # The download and the artifact would each fit alone, but they share the disk.
    free = (hub.folder / "model.safetensors").stat().st_size + 1000
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free))
    with pytest.raises(CapacityError, match="its disk has"):
        open_artifact(MODEL)
    assert not weights_among(hub.downloaded)


def test_offline_the_cache_serves_what_it_has(hub, tmp_path, monkeypatch):
    online = compile_artifact(MODEL, tmp_path / "online.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert compile_artifact(MODEL, tmp_path / "offline.gguf").read_bytes() == online.read_bytes()
    with pytest.raises(StorageError, match="not in the hub's cache, and HF_HUB_OFFLINE is set"):
        open_artifact("smith/other")


def test_repositories_that_cannot_be_used(hub):
    with pytest.raises(InputError, match=r"'smith/typo' is not a file or folder here.* spelling"):
        open_artifact("smith/typo")
    hub.gated = True
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        open_artifact(MODEL)
    hub.gated = False
    (hub.folder / "model.safetensors").unlink()
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    with pytest.raises(UnsupportedError, match="safetensors only"):
        open_artifact(MODEL)
