"""`fucina splat sweep` as a process, with real workers that are stopped and killed."""

import json
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from fucina.errors import InputError
from fucina.evidence import stored
from fucina.splat import load, train
from fucina.splat.evaluation import evaluate
from fucina.splat.evidence import JOB
from fucina.splat.scenes import load_scene
from fucina.splat.sweep.in_turn import in_turn
from fucina.splat.sweep.plan import Setup, plan_runs
from fucina.splat.sweep.work import Workplace, perform
from fucina.splat.training.checkpoint import load_checkpoint
from tests.cluster.rig import isolated, raylet_of, two_nodes

PATIENCE = 300  # seconds
STEPS = 6000  # A fast core takes 1,000 in 0.2 s, and would be done before it is stopped.


def start(*arguments, output):
    words = [sys.executable, "-m", "fucina", "splat", "sweep", *map(str, arguments), "-o", output]
    words += ["--device", "cpu", "--threads", "1"]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def held_workers(process, folders, number):
    """Return each run's nth worker, suspended as it trains, so that none ends before all begin."""
    deadline, workers = time.monotonic() + PATIENCE, {}
    while len(workers) < len(folders):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)
        for folder in set(folders) - set(workers):
            log = (folder / "log.txt").read_text() if (folder / "log.txt").exists() else ""
            if log.count("Training on") >= number:
                workers[folder] = psutil.Process(int(re.findall(r"Process (\d+)", log)[number - 1]))
                workers[folder].suspend()
    return [workers[folder] for folder in folders]


def stop_at_a_checkpoint(process, folders, unheeded=()):
    """The workers first get the `unheeded` signals, as from a terminal or a service manager."""
    workers = held_workers(process, folders, 1)
    for worker in workers:
        for number in unheeded:
            worker.send_signal(number)
        some_steps = worker.cpu_times().user + 0.1
        worker.resume()
        while worker.cpu_times().user < some_steps:
            assert worker.status() != psutil.STATUS_ZOMBIE
            time.sleep(0.005)
        worker.suspend()
    assert not any((folder / "checkpoint.npz").exists() for folder in folders)
    process.send_signal(signal.SIGTERM)
    for worker in workers:
        worker.resume()
    assert "--resume goes on" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130
    steps = [load_checkpoint(folder / "checkpoint.npz")[0].step for folder in folders]
    assert all(steps)
    return steps


def test_a_sweep_outlasts_a_stop_a_killed_worker_and_a_failed_scene(small_scene, tmp_path):
    output = tmp_path / "sweep"
    folder = output / small_scene.name / "max-splats=400" / "seed-0"
    words = (small_scene, "--steps", STEPS, "--variant", "max-splats=400")
    process = start(*words, output=output)
    (step,) = stop_at_a_checkpoint(process, [folder], unheeded=(signal.SIGINT, signal.SIGTERM))

    process = start(tmp_path / "absent", *words, "--resume", "--json", output=output)
    held_workers(process, [folder], 2)[0].kill()
    report, notices = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert "has died" in notices
    assert "1 of 2 runs failed" in notices.splitlines()[-1]
    failed, resumed = json.loads(report)["runs"]
    assert "There is no scene" in failed["error"]
    assert resumed["score"]["first_step"] == step
    unbroken = train(small_scene, tmp_path, steps=STEPS, max_splats=400, device="cpu", threads=1)
    assert (folder / "splats.ply").read_bytes() == unbroken.path.read_bytes()

    process = start(*words, "--resume", "--against", output, output=output)
    table, _ = process.communicate(timeout=PATIENCE)
    score = resumed["score"]
    figures = [f"{score['psnr']:.2f}", f"{score['ssim']:.4f}", str(unbroken.splats)]
    figures += [f"{score['seconds']:.1f}+", "1", "+0.00", "+0.0000", "1.00×", "-"]
    assert table.splitlines()[-1].split() == ["(mean)", "max-splats=400", "1/1", *figures]
    assert (folder / "log.txt").read_text().count("Process") == 3


def test_a_run_ignores_an_audits_choices_and_is_scored_at_the_sweeps_resolution(
    small_scene, tmp_path, monkeypatch, cpu
):
    monkeypatch.setattr(stored, "_path", lambda: tmp_path / "variants.json")
    stored.store(JOB, cpu, {"ssim": "separate"})
    runs = plan_runs([small_scene], ["max-resolution=16"], 1, Setup(5))
    (tmp_path / "sweep.json").touch()
    score = perform(runs[0], Workplace(tmp_path, "cpu", 1)).score

    folder, views = tmp_path / runs[0].place, load_scene(small_scene).views("test")
    assert "from an audit" not in (folder / "log.txt").read_text()
    assert score.psnr == pytest.approx(
        evaluate(cpu, load(folder / "splats.ply"), views, "white").psnr
    )


def test_a_missing_device_is_one_error_before_any_run(small_scene, tmp_path):
    runs = plan_runs([small_scene], (), 1, Setup())
    with pytest.raises(InputError, match="no device named 'abacus'"):
        next(in_turn(runs, Workplace(tmp_path, "abacus", None)))


@pytest.mark.slow
@isolated
def test_on_two_nodes_a_killed_workers_scene_goes_on_from_its_checkpoint(
    small_scene, tmp_path, monkeypatch
):
    output = tmp_path / "sweep"
    folders = [output / small_scene.name / "default" / f"seed-{seed}" for seed in (0, 1)]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # As a shell starts a background job.
    with two_nodes(monkeypatch) as cluster:
        words = (small_scene, "--steps", STEPS, "--max-splats", 400, "--seeds", 2)
        words += ("--ray", cluster.address)
        saved = stop_at_a_checkpoint(start(*words, output=output), folders)

        process = start(*words, tmp_path / "absent", "--resume", "--json", output=output)
        killed, spared = held_workers(process, folders, 2)
        assert raylet_of(killed.pid) != raylet_of(spared.pid)
        killed.kill()
        spared.resume()
        report, notices = process.communicate(timeout=PATIENCE)
    assert notices.count("has died") == 1
    assert "2 of 4 runs failed" in notices.splitlines()[-1]
    scores = [run["score"] for run in json.loads(report)["runs"] if run["score"]]
    assert [score["first_step"] for score in scores] == saved
    unbroken = train(small_scene, tmp_path, steps=STEPS, max_splats=400, device="cpu", threads=1)
    assert (folders[0] / "splats.ply").read_bytes() == unbroken.path.read_bytes()
