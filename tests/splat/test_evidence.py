"""Training as a workload: its rounds, its costs and its gates; and variants in `train`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fucina.errors import FormatError, InputError
from fucina.evidence import stored
from fucina.evidence.ab import compare
from fucina.evidence.gates import overall
from fucina.evidence.variants import Choices, Edit, Risk
from fucina.splat import kernels, train
from fucina.splat.bearings import Bearings
from fucina.splat.evidence import JOB, is_scene, open_workload
from fucina.splat.evidence.costs import measure_load
from fucina.splat.evidence.rig import make_camera, make_table
from fucina.splat.formats import save
from fucina.splat.kernels import layout, reference
from fucina.splat.renderer import Renderer
from fucina.splat.training.checkpoint import Source, require_views, save_checkpoint
from fucina.splat.training.trainer import Trainer

DEFAULTS = Choices(JOB.stages("cpu"))
SOURCES = Path(kernels.__file__).parent
OTHERS = [(stage.name, v.name) for stage in DEFAULTS.stages for v in stage.variants[1:]]


def edited(kernel, source, header, old, new):
    """A CPU source, with a changed copy of one of its headers pasted in."""
    text = (SOURCES / "shared" / header).read_text().replace("#pragma once", "")
    assert old in text
    text = text.replace(old, new).replace('#include "', '#include "../shared/')
    whole = (SOURCES / "cpu" / source).read_text()
    whole = whole.replace(f'#include "../shared/{header.replace(kernel, "mapped")}"', text)
    assert new in whole
    return replace(DEFAULTS, edits={kernel: Edit(source, whole)})


def tighter_bounds(share):
    """A real way to be faster: cut every splat off nearer its centre, which leaves fewer pairs."""
    line = "Projection p = project_gaussian(&g, op->step);"
    new = f"{line} p.half_width *= {share}f;"
    return edited("project", "mapped.c", "project.h", f"const {line}", new)


@pytest.fixture(scope="module")
def workload(cpu, small_scene):
    return open_workload(small_scene, cpu)


@pytest.mark.parametrize(("stage", "name"), OTHERS)
def test_every_variant_passes_the_gates_of_its_risk(workload, stage, name):
    other = DEFAULTS.but({stage: name})
    gates = workload.judge(DEFAULTS, other, other.risk_against(DEFAULTS), seconds=600)
    if (stage, name) == ("splats", "f16"):
        assert [gate.outcome != "failed" for gate in gates] == [True, True]
        assert gates[0].outcome == "passed"
        assert "4 pairs" in gates[1].detail
    else:
        assert overall(gates) == "passed", gates


def test_atomic_sums_are_not_held_to_the_same_bits(workload):
    slow = DEFAULTS.but({"backward": "pixel"})
    gates = workload.judge(slow, slow.but({"sort": "host"}), Risk.SAME_BITS, 600)
    assert overall(gates) == "passed"
    assert "atomic" in gates[1].name


@pytest.mark.parametrize(
    ("stage", "name", "risk", "gate"),
    [
        ("backward", "kahan", Risk.SAME_BITS, "one step"),
        ("decay", "host", Risk.SAME_BITS, "one refinement"),
        ("splats", "f16", Risk.REORDERED_SUMS, "one picture"),
    ],
)
def test_a_variant_fails_the_gates_of_a_lesser_risk(workload, stage, name, risk, gate):
    gates = workload.judge(DEFAULTS, DEFAULTS.but({stage: name}), risk, 600)
    assert gate in [each.name for each in gates if each.outcome == "failed"]


def test_a_variant_with_less_work_that_loses_half_a_decibel_is_rejected(cpu, workload):
    situation, cut = workload.situation, tighter_bounds(0.55)
    loads = [
        measure_load(
            cpu,
            Renderer(cpu, situation.snapshot.tables.splats(), 40, 40, choices),
            [situation.views[0].camera],
        )
        for choices in (DEFAULTS, cut)
    ]
    assert loads[1].pairs < 0.9 * loads[0].pairs
    (gate,) = workload.judge(DEFAULTS, cut, Risk.LOWER_PRECISION, 600)
    assert gate.outcome == "failed"
    assert 0.4 < float(gate.detail.split()[0]) < 0.7
    comparison = compare(workload, DEFAULTS, cut, seconds=0)
    assert comparison.verdict == "reject"
    assert "fails the gate on one picture" in comparison.reason


def test_short_runs_find_a_backward_pass_that_harms_only_training(workload):
    lazy = edited("blend_backward", "blend.c", "blend.h", "-pixel->behind,", "0.0f * hit.after,")
    render, runs = workload.judge(DEFAULTS, lazy, Risk.LOWER_PRECISION, 600)
    assert (render.outcome, runs.outcome) == ("passed", "failed")


def test_short_runs_without_time_decide_nothing(workload):
    other = DEFAULTS.but({"splats": "f16"})
    assert overall(workload.judge(DEFAULTS, other, Risk.LOWER_PRECISION, 0)) == "undecided"


def test_rounds_repeat_the_same_steps_and_their_refinement(workload):
    results = []
    for run in (workload.start(DEFAULTS), workload.start(DEFAULTS.but({"targets": "uploaded"}))):
        for _ in range(2):
            run.prepare()
            run.advance()
            results.append(run._trainer.model.tables())
    assert workload.round == "25 steps of training"
    assert len({b"".join(table.tobytes() for table in tables) for tables in results}) == 1
    assert results[0].moments.any()
    assert not results[0].statistics.any()  # Refinement clears them.


def test_the_kernels_that_take_time_have_a_cost_and_a_stage(workload):
    rows = {row for stage in DEFAULTS.stages for row in stage.rows}
    slow = {"pairs": "atomic", "ssim": "separate", "adam": "per-tensor"}
    without_cost = set()
    for choices in (DEFAULTS, DEFAULTS.but(slow)):
        run = workload.start(choices)
        run.prepare()
        run.advance()
        for launch in (*run._trainer.program.launches, *run._trainer.model.launches()):
            if (cost := run.cost(launch)) is None:
                without_cost.add(launch.kernel.name)
                continue
            assert launch.kernel.name in rows
            assert 0 < cost.bytes <= 2 * sum(buffer.nbytes for buffer in launch.buffers.values())
    assert without_cost == {"scan_pairs", "total_claims", "find_tile_starts", "finish_step"}


def test_the_estimate_of_hits_is_near_the_references_count(cpu):
    camera = make_camera(45, 27)
    table = make_table(camera, 203)
    load = measure_load(cpu, Renderer(cpu, layout.from_table(table), 45, 27), [camera] * 2)
    hits = sum(np.count_nonzero(layer.alpha) for layer in reference.Picture(table, camera)._layers)
    assert load.hits == pytest.approx(hits, rel=0.05)


def test_levelled_splats_of_any_format_start_in_their_scene(
    cpu, workload, small_scene, scene, tmp_path
):
    splats = replace(workload.situation.snapshot.tables.splats(), antialiased=True)
    bearings = Bearings.of_cameras([view.camera for view in scene.views("train")], splats.means)
    levelled, moved = bearings.levelled(splats)
    assert np.abs(levelled.means - splats.means).mean() > 0.2
    save(tmp_path / "splats.spz", levelled, moved)
    snapshot = open_workload(small_scene, cpu, tmp_path / "splats.spz").situation.snapshot
    assert snapshot.settings.antialias
    assert np.abs(snapshot.tables.splats().means - splats.means).mean() < 0.02


def test_a_workload_starts_from_a_checkpoint_a_ply_or_their_folder(
    cpu, workload, small_scene, scene, tmp_path
):
    snapshot = replace(workload.situation.snapshot, step=500)  # A run's very end.
    with pytest.raises(InputError, match="holds neither"):
        open_workload(small_scene, cpu, tmp_path)
    save(tmp_path / "splats.ply", snapshot.tables.splats())
    assert open_workload(small_scene, cpu, tmp_path).subject.settings["step"] == 24_020

    checkpoint = tmp_path / "checkpoint.npz"
    save_checkpoint(checkpoint, snapshot, require_views(checkpoint, Source(), scene))
    late = open_workload(small_scene, cpu, tmp_path, max_resolution=20)
    assert (late.subject.settings["step"], late.subject.settings["pixels"]) == (499, "20 × 20")
    assert set(late.subject.digests) == {"photographs", "checkpoint"}
    assert overall(late.judge(DEFAULTS, DEFAULTS, Risk.SAME_BITS, 600)) == "passed"

    save_checkpoint(checkpoint, snapshot, Source(views="another scene's"))
    with pytest.raises(InputError, match="other views"):
        open_workload(small_scene, cpu, checkpoint)
    Image.new("RGB", (1, 1)).save(checkpoint, "png")
    with pytest.raises(FormatError, match="damaged"):
        open_workload(small_scene, cpu, checkpoint)


@pytest.mark.parametrize("backend", ["simulated", "cuda"])
def test_a_gpus_variants_pass_their_gates_together(
    request, backend, workload, small_scene, tmp_path
):
    save_checkpoint(tmp_path / "run.npz", workload.situation.snapshot, Source())
    on_gpu = open_workload(small_scene, request.getfixturevalue(backend), tmp_path / "run.npz")
    a = Choices(JOB.stages("cuda"))
    for flags in (
        "targets=uploaded pairs=atomic sort=host launch=single",
        "ssim=separate backward=kahan adam=per-tensor decay=host",
        "splats=f16 forward=f16",
    ):
        b = a.with_flags(flags.split(), "cuda")
        outcomes = [gate.outcome for gate in on_gpu.judge(a, b, b.risk_against(a), 0)]
        assert outcomes == (["passed", "undecided"] if "f16" in flags else ["passed"] * 3)


def test_a_scene_is_told_from_other_things(small_scene, tmp_path):
    assert is_scene(small_scene)
    assert not any(map(is_scene, (tmp_path, tmp_path / "none", Path("a" * 5000), Path(__file__))))


def test_train_takes_stored_variants_and_then_its_own(cpu, small_scene, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_path", lambda: tmp_path / "variants.json")
    stored.store(JOB, cpu, {"ssim": "separate", "adam": "per-tensor"})
    launched = []
    monkeypatch.setattr(
        Trainer,
        "take_steps",
        lambda self, stop: (launched.extend(self.program.launches), setattr(self, "step", stop)),
    )
    train(small_scene, tmp_path, steps=1, device="cpu", variants=["adam=fused", "pairs=atomic"])
    names = {launch.kernel.name for launch in launched}
    assert {"ssim_forward", "append_pairs"} <= names
    assert "adam" not in names


def test_train_runs_an_edited_kernel(small_scene, tmp_path):
    (tmp_path / "mine.c").write_text(tighter_bounds(0.7).edits["project"].text)
    shutil.copy(SOURCES / "cpu" / "mapped.c", tmp_path / "same.c")
    results = [
        train(
            small_scene, tmp_path / f"run{i}", steps=5, device="cpu", variants=v
        ).path.read_bytes()
        for i, v in enumerate([(), f"splats={tmp_path}/same.c", f"splats={tmp_path}/mine.c"])
    ]
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["backward=block"], "tile, kahan, subgroup, pixel, not 'block'"),
        (["forward=f16"], "variants of forward are f32"),
        (["raster=tile"], "the stages are targets, splats"),
        (["pairs=atomic", f"pairs={SOURCES}/cpu/pairs.c"], "for emit_pairs, but no such kernel"),
    ],
)
def test_train_refuses_a_variant_that_it_cannot_use(small_scene, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train(small_scene, tmp_path, steps=1, device="cpu", variants=flags)
