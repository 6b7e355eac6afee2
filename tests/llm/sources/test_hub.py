"""Hub ids, against a small hub of our own on the loopback interface, through the real client."""

import hashlib
import json
import re
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest

import fucina
from fucina.cli.chat import chat_command
from fucina.errors import CapacityError, FormatError, InputError, StorageError, UnsupportedError
from fucina.llm.artifact import (
    inspect_model,
    open_artifact,
    preview_artifact,
    verify_artifact,
)
from fucina.llm.gguf import reader
from fucina.llm.quality.evaluate import Protocol, evaluate
from fucina.llm.runtime.loading import LoadSettings
from fucina.llm.server.catalogue import catalogue
from fucina.llm.sources import at_revision, hub_gguf, load_tokenizer
from tests.llm.checkpoints import edit_json, tiny_checkpoint
from tests.llm.ggufs import rewrite, split

MODEL = "smith/tiny"
COMMITS = {"main": "c" * 40, "v1": "d" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        hub.requests += 1
        stated = re.search(r"/(?:revision|tree|resolve)/([^/]+)/?(.*)", path)
        revision, name = map(unquote, stated.groups()) if stated else ("main", "")
        commit = COMMITS.get(revision, revision)
        folder = hub.older if commit == COMMITS["v1"] else hub.folder
        paths = filter(Path.is_file, folder.rglob("*"))
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in paths}
        if MODEL not in path:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif commit not in COMMITS.values():
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(rows).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            self.reply(200, json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())
        elif hub.gated:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.reply(206, files[name][first : last + 1])
        else:
            if self.command == "GET":
                hub.downloaded.add(name)
            self.reply(200, files[name], {"ETag": digest(files[name]), "X-Repo-Commit": commit})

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
    return {name for name in names if name.endswith((".safetensors", ".bin", ".gguf"))}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(folder=tmp_path / "repository", downloaded=set(), requests=0, gated=False)
    hub.older = tmp_path / "older"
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
    hub, cpu, tmp_path, sharded
):
    if sharded:
        (hub.folder / "model.safetensors").unlink()
        hub.model.save_pretrained(hub.folder, max_shard_size="200kB")
    expected = fucina.compile(hub.folder, tmp_path / "local.gguf").read_bytes()
    assert open_artifact(MODEL).path.read_bytes() == expected
    assert weights_among(hub.downloaded) == {file.name for file in hub.folder.glob("*.safetensors")}
    hub.requests = 0
    assert open_artifact(MODEL).path.read_bytes() == expected
    served = catalogue([MODEL, str(tmp_path / "local.gguf")], LoadSettings("cpu"), None).served
    assert served[MODEL].context == 256
    (tmp_path / "text.txt").write_text("Too short.")
    with pytest.raises(InputError, match="fewer than one chunk"):
        evaluate(MODEL, tmp_path / "text.txt", cpu, Protocol())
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


def test_what_cannot_chat_or_take_text_is_known_before_its_weights(hub, caplog):
    (hub.folder / "chat_template.jinja").unlink()
    with pytest.raises(UnsupportedError, match="cannot chat"):
        chat_command(MODEL)
    shutil.copytree(hub.folder, hub.older, ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(UnsupportedError, match="has no tokenizer"):
        chat_command(MODEL, revision="v1")
    preview_artifact(f"{MODEL}@v1")
    assert caplog.text.count("will take token ids only") == 1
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
    online = fucina.compile(MODEL, tmp_path / "online.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fucina.compile(MODEL, tmp_path / "offline.gguf").read_bytes() == online.read_bytes()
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


def test_a_revision_has_its_own_files_and_artifact(hub, tmp_path):
    shutil.copytree(hub.folder, hub.older)
    edit_json(hub.older / "config.json", max_position_embeddings=99)
    names = [MODEL, f"{MODEL}@v1", MODEL, at_revision(MODEL, COMMITS["v1"])]
    contexts = [open_artifact(name).metadata["llama.context_length"] for name in names]
    assert contexts == [256, 99, 256, 99]
    compiled = fucina.compile(MODEL, tmp_path / "old.gguf", revision="v1")
    assert compiled.read_bytes() == open_artifact(f"{MODEL}@v1").path.read_bytes()
    for use in (fucina.load, fucina.load_tokenizer):
        with pytest.raises(InputError, match="smith/tiny has no branch, tag or commit 'refs/pr/2'"):
            use(MODEL, revision="refs/pr/2")


@pytest.fixture
def ggufs(hub, tmp_path):
    """The repository holds a whole Q8_0 file, and a Q4_0 one in three parts."""
    whole, other = (
        fucina.compile(hub.folder, tmp_path / f"tiny-{quant}.gguf", quant)
        for quant in ("Q8_0", "Q4_0")
    )
    shutil.rmtree(hub.folder)
    (hub.folder / "Q4_0").mkdir(parents=True)
    shutil.copy(whole, hub.folder)
    split(other, hub.folder / "Q4_0", 3)
    return {"Q8_0": whole, "Q4_0": other}


@pytest.mark.parametrize(("quant", "files"), [("Q8_0", 1), ("Q4_0", 3)])
def test_a_quantisation_picks_its_files_once(hub, ggufs, tmp_path, quant, files):
    name = f"{MODEL}:{quant.lower()}"
    copy = fucina.compile(name, tmp_path / "copy.gguf")
    assert inspect_model(copy).tensors[0].format == inspect_model(ggufs[quant]).tensors[0].format
    assert len(hub.downloaded) == files
    hub.requests = 0
    assert open_artifact(name).tensors.keys() == open_artifact(ggufs[quant]).tensors.keys()
    assert verify_artifact(name).digests
    assert hub.requests == 0


def test_a_gguf_on_the_hub_is_judged_by_its_header(hub, ggufs, tmp_path, monkeypatch):
    def refuse(blueprint):
        raise CapacityError(f"too little memory for {blueprint.quant}")

    monkeypatch.setattr(reader, "_FIRST_FETCH", 100)
    assert inspect_model(f"{MODEL}:Q4_0").tensors == inspect_model(ggufs["Q4_0"]).tensors
    assert preview_artifact(f"{MODEL}:Q8_0", "F16").quant == "F16"
    assert load_tokenizer(f"{MODEL}:Q4_0").encode("<|im_start|>") == [1]
    with pytest.raises(CapacityError, match="too little memory for Q4_0"):
        open_artifact(f"{MODEL}:Q4_0", admit=refuse)
    with pytest.raises(InputError, match="is Q4_0, not Q8_0"):
        open_artifact(f"{MODEL}:Q4_0", "Q8_0")
    rewrite(ggufs["Q8_0"], hub.folder / "odd.Q6_K.gguf", {"general.architecture": "mamba"})
    with pytest.raises(UnsupportedError, match="mamba"):
        open_artifact(f"{MODEL}:Q6_K")
    rewrite(ggufs["Q8_0"], hub.folder / "new.Q3_K.gguf", {"fucina.artifact.version": 2})
    with pytest.raises(UnsupportedError, match="version 2"):
        open_artifact(f"{MODEL}:Q3_K")
    with pytest.raises(StorageError, match="Could not read the text file"):
        fucina.compile(f"{MODEL}:Q8_0", tmp_path / "out.gguf", calibrate=tmp_path / "typo.txt")
    with pytest.raises(InputError, match="is a folder"):
        fucina.compile(f"{MODEL}:Q8_0", tmp_path)
    words = {"tokenizer.ggml.pre": "runes"}
    rewrite(ggufs["Q8_0"], hub.folder / "odd.Q5_K.gguf", words, keep=lambda k: "fucina" not in k)
    with pytest.raises(UnsupportedError, match="pre-tokenizer 'runes'"):
        open_artifact(f"{MODEL}:Q5_K")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(CapacityError, match="its disk has"):
        open_artifact(f"{MODEL}:Q8_0")
    assert not hub.downloaded


def test_offline_a_gguf_that_another_tool_fetched_is_found(hub, ggufs, monkeypatch):
    huggingface_hub.hf_hub_download(MODEL, "tiny-Q8_0.gguf")
    huggingface_hub.hf_hub_download(MODEL, "Q4_0/tiny-Q4_0-00001-of-00003.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert open_artifact(f"{MODEL}:Q8_0").path.read_bytes() == ggufs["Q8_0"].read_bytes()
    with pytest.raises(StorageError, match="not in the hub's cache, and HF_HUB_OFFLINE is set"):
        open_artifact(f"{MODEL}:Q4_0")


def test_a_gguf_repository_says_what_it_has(hub, ggufs):
    choices = r"as in smith/tiny:Q4_0\. It has Q4_0, Q8_0\."
    with pytest.raises(InputError, match=f"has no 'Q4'.*{choices}"):
        open_artifact(f"{MODEL}:Q4")
    with pytest.raises(UnsupportedError, match=f"not a checkpoint.*{choices}"):
        open_artifact(MODEL)
    (hub.folder / "Q4_0" / "tiny-Q4_0-00002-of-00003.gguf").unlink()
    with pytest.raises(FormatError, match="lacks Q4_0/tiny-Q4_0-00002-of-00003"):
        open_artifact(f"{MODEL}:Q4_0")
    hub.gated = True
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        open_artifact(f"{MODEL}:Q8_0")


PUBLISHED = [
    "m-BF16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    "m-Q2_K.gguf",
    "m-Q2_K_L.gguf",
    "m-IQ4_XS-imat.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-q5_0.gguf",
    "m-q5_0-00001-of-00002.gguf",
    "m-q5_0-00002-of-00002.gguf",
    "small-Q6_K.gguf",
    "large/large-Q6_K.gguf",
    "../outside-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("F16", ["m.f16.gguf"]),
        ("Q2_K", ["m-Q2_K.gguf"]),
        ("iq4_xs", ["m-IQ4_XS-imat.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("Q5_0", ["m-q5_0.gguf"]),
        ("m-q5_0-00002-of-00002.gguf", ["m-q5_0-00001-of-00002.gguf"]),
        ("Q6_K", ["large/large-Q6_K.gguf", "small-Q6_K.gguf"]),
        ("large-Q6_K.gguf", ["large/large-Q6_K.gguf"]),
        ("Q4_XS", []),
        ("Q8_0", []),
    ],
)
def test_which_file_a_name_picks(wanted, found):
    assert hub_gguf._matches(wanted, PUBLISHED) == found
