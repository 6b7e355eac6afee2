"""What a release has stored opens in every later one.

These spell out version 1 of three formats, so that none can change unnoticed. The tests beside
sessions, names, checkpoints, notes, captures and records do the same for those.
"""

import hashlib
import json
import struct
from pathlib import Path

import gguf
import numpy as np

import fucina
from fucina.evidence import stored
from fucina.llm.artifact import verify_artifact
from fucina.splat.camera import Camera
from fucina.splat.kernels.variants import stages
from fucina.splat.scenes import View, digest_views
from fucina.splat.sweep.ledger import ledger_fields, read_ledger
from tests.llm.checkpoints import tiny_checkpoint

SWEEP = """{"version": 1, "runs": [
 {"run": {"scene": "lego", "variant": "antialias", "seed": 1, "source": "/scenes/lego",
          "setup": {"steps": 7000, "max_splats": 9000, "max_resolution": 400, "exposure": false,
                    "antialias": true, "kernels": ["sort=host"], "edits": [],
                    "background": "black", "scored_resolution": 800},
          "views": "0f"},
  "score": {"psnr": 30.5, "ssim": 0.9, "splats": 8000, "seconds": 2.5, "first_step": 40,
            "device": "cpu"},
  "error": null}]}"""


def digest(data):
    return hashlib.sha256(data).hexdigest()


def test_an_artifact_has_the_keys_and_digests_of_version_1(tmp_path):
    tiny_checkpoint("llama", tmp_path)
    path = fucina.compile(tmp_path, tmp_path / "out.gguf")
    verify_artifact(path)
    file = gguf.GGUFReader(path)
    fields = {name: field for name, field in file.fields.items() if name.startswith("fucina.")}
    ours = {name.removeprefix("fucina."): field.contents() for name, field in fields.items()}
    assert ours.pop("artifact.version") == 1
    assert ours.pop("stop_ids") == [2]
    assert json.loads(ours.pop("tokenizer_outline"))["model"]["merges"] is None
    assert ours.pop("artifact.source.digests") == [
        digest((tmp_path / name).read_bytes()) for name in ours.pop("artifact.source.files")
    ]
    assert ours.pop("artifact.tensor.names") == [t.name for t in file.tensors]
    assert ours.pop("artifact.tensor.formats") == [t.tensor_type.name for t in file.tensors]
    assert ours.pop("artifact.tensor.digests") == [digest(t.data.tobytes()) for t in file.tensors]
    assert len(ours.pop("artifact.tensor.reasons")) == len(file.tensors)

    def end(field):
        return field.offset + sum(part.nbytes for part in field.parts)

    last, content = fields["fucina.artifact.header_digest"], path.read_bytes()
    header = bytearray(content[: last.offset] + content[end(last) : end(file.tensors[-1].field)])
    struct.pack_into("<Q", header, 16, file.fields["GGUF.kv_count"].contents() - 1)
    assert ours == {"artifact.header_digest": digest(header + bytes(-len(header) % 32))}


def test_a_sweep_of_version_1_opens_whole(tmp_path):
    (tmp_path / "sweep.json").write_text(SWEEP)
    entries = read_ledger(tmp_path)
    assert json.loads(json.dumps(ledger_fields(entries))) == json.loads(SWEEP)
    assert entries[0].run.place == Path("lego/antialias/seed-1")


def test_views_keep_the_digest_that_checkpoints_and_sweeps_know_them_by():
    view = View(Path("anywhere/a.png"), Camera(np.eye(4), 50.00004, 60, 32, 24, 64, 48))
    numbers = struct.pack("<20d", *np.eye(4).flat, 50, 60, 32, 24)
    assert digest_views([view]) == digest(b"[('a.png', 64, 48)]" + numbers)


def test_an_audits_choices_of_version_1_still_count(cpu, tmp_path, monkeypatch):
    choices = {"version": 1, "devices": {f"cpu: {cpu.hardware}": {"splat": {"sort": "host"}}}}
    (tmp_path / "audits").mkdir()
    (tmp_path / "audits" / "variants.json").write_text(json.dumps(choices))
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path))
    assert stored.choose("splat", stages("cpu"), cpu).names == {"sort": "host"}
