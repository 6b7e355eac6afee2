"""Checks of the loss, of a whole step, and of the kernels of refinement."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fucina.device import Tolerance
from fucina.device.buffer import Array
from fucina.device.contract import EXACT
from fucina.evidence.harness import Harness, compare
from fucina.splat.evidence.rig import (
    Rig,
    StepRig,
    expect,
    launcher_of,
    make_camera,
    make_pictures,
    make_table,
    require,
)
from fucina.splat.kernels import contracts, layout, reference
from fucina.splat.kernels.adjustment import Exposures, adjusted_loss
from fucina.splat.kernels.launcher import EMIT_CHUNK, over_items
from fucina.splat.kernels.pipeline import Pipeline
from fucina.splat.scenes import View
from fucina.splat.scenes.images import write_png
from fucina.splat.training.model import Tables
from fucina.splat.training.recipe import Recipe, Settings
from fucina.splat.training.refinement import Survey, faded_logits
from fucina.splat.training.trainer import Snapshot, Trainer

_CAMERA = StepRig.CAMERA


def loss(width: int, height: int, harness: Harness) -> None:
    camera = make_camera(width, height)
    rig = Rig(harness, make_table(camera, 0), camera)
    image, target = make_pictures(width, height)
    rig.change_step(target=1)
    harness.device.write(rig.canvas.image, rig.planes(image))
    targets = harness.upload(np.stack([rig.planes(target // 2), rig.planes(target)]))
    rig.run(*rig.canvas.loss(targets))

    truth = reference.Loss(image, target, rig.step[0])
    errors = harness.device.read(rig.canvas.errors).sum(axis=0)
    expect(contracts.LOSS, "errors", errors, truth.errors)
    expect(contracts.LOSS, "image_gradient", rig.picture(rig.canvas.image_gradient), truth.gradient)


def adjustments(masked: bool, exposed: bool, harness: Harness) -> None:
    """The loss with a mask and gains, of the second slot and the third view."""
    camera, random, device = make_camera(301, 9), np.random.default_rng(3), harness.device
    rig = Rig(harness, make_table(camera, 0), camera)
    image, target = make_pictures(camera.width, camera.height)
    image, target = np.roll(image, -20, axis=1), np.roll(target, -20, axis=1)
    kept = random.random(target.shape[:2]) < (0.7 if masked else 1)
    before = random.uniform(0.001, 0.3, (4, 6)).astype(np.float32).view(layout.EXPOSURE)[:, 0]
    visits = np.array([(0, 1, 1), (2, 0.02, 1.7)], layout.VISIT)
    rig.change_step(target=1)
    device.write(rig.canvas.image, rig.planes(image))
    device.write(rig.canvas.count("steps"), np.ones(1, np.int32))
    targets = harness.upload(np.stack([rig.planes(target // 2), rig.planes(target)]))
    planes = rig.planes(np.dstack([~kept, kept] * 2).astype(np.uint8))
    masks = harness.upload(planes[:2]) if masked else None
    exposures = Exposures(harness.upload(before), harness.upload(visits)) if exposed else None
    rig.run(*adjusted_loss(rig.canvas, targets, masks, exposures))

    log_gains = before["log_gains"][2] * exposed
    truth = reference.AdjustedLoss(image, target, rig.step[0], log_gains, kept)
    expect(contracts.ADJUST, "adjusted", rig.picture(rig.canvas.adjusted), truth.adjusted)
    ours = rig.picture(rig.canvas.image_gradient).astype(np.float64)
    ours[..., 3] -= ours[..., :3] @ rig.step[0]["background"]
    expect(contracts.ADJUST_BACKWARD, "image_gradient", ours, truth.image_gradient)
    require(not ours[~kept].any(), "an ignored pixel has no gradient")
    if exposures:
        after = device.read(exposures.exposures)
        moved, squares = reference.fit_exposure(before[2], truth.by_log_gains, visits[1])
        move = after["log_gains"][2] - log_gains
        expect(contracts.FIT_EXPOSURE, "exposures", move, moved - log_gains)
        expect(contracts.FIT_EXPOSURE, "exposures", after["mean_squares"][2], squares)
        require((after != before).tolist() == [False, False, True, False], "the others stay")


def whole_step(harness: Harness) -> None:
    table, contract = make_table(_CAMERA, 90), contracts.PROJECT_BACKWARD
    rig = StepRig(harness, table)
    rig.run(*rig.step_work())

    picture = reference.Picture(table, _CAMERA)
    by_image = reference.Loss(picture.image, rig.target, rig.step[0]).image_gradient
    gradient, scores = picture.backward(by_image)
    moved, moments = reference.adam(table, rig.old_moments, gradient, rig.step[0])
    expect(contract, "parameters", rig.table(rig.parameters), moved)
    for part in np.split(np.arange(layout.MOMENT_ROWS), [layout.SECOND_MOMENTS]):
        expect(contract, "moments", rig.table(rig.moments)[:, part], moments[:, part])
    ours, extents = rig.table(rig.statistics).T
    expect(contract, "statistics", ours, scores)
    compare("which splats have an extent", extents > 0, scores > 0, EXACT)
    require(rig.state("steps") == 1, "the step is counted")
    require(harness.device.read(rig.canvas.step)["seed"] == 77, "the plan's next step is current")


def photographs(harness: Harness) -> None:
    """Each step of a trainer meets its own photograph. Rates of zero keep the splats still."""
    table, random = make_table(_CAMERA, 40), np.random.default_rng(0)
    recipe = Recipe(scale_rate=0, quat_rate=0, opacity_rate=0, colour_rate=0, harmonics_rate=0)
    snapshot = Snapshot(Settings(100), recipe, 0.0, 0, Tables.untrained(layout.from_table(table)))
    targets = random.integers(256, size=(3, _CAMERA.height, _CAMERA.width, 4), dtype=np.uint8)
    image = reference.Picture(table, _CAMERA).image
    with TemporaryDirectory() as folder:
        views = [View(Path(folder, f"{index}.png"), _CAMERA) for index in range(len(targets))]
        for view, target in zip(views, targets, strict=True):
            write_png(view.path, target)
        trainer = Trainer(harness.device, views, snapshot, launcher_of(harness).choices, pairs=8)
        harness.launched |= {launch.kernel.name for launch in trainer.program.launches}
        for steps in (2, 1) if harness.device.runs_kernels else ():
            trainer.advance(steps)
            (step,) = trainer.schedule.plan(trainer.step - 1, trainer.step)
            truth = reference.Loss(image, targets[trainer.schedule.views[trainer.step - 1]], step)
            compare("the loss", np.array([trainer.loss]), [truth.value], Tolerance(relative=1e-5))


def overflow(harness: Harness) -> None:
    """It changes nothing, and is sticky."""
    rig, device = StepRig(harness, make_table(_CAMERA, 90), pairs=20), harness.device
    kept = (rig.parameters, rig.moments, rig.statistics, rig.canvas.step)
    before = [device.read(buffer).tobytes() for buffer in kept]
    rig.run(*rig.step_work())
    needed = rig.state("pairs_needed")
    require(needed > 20, "more room is asked for")

    rig.pipeline = Pipeline(rig.canvas, rig.parameters, needed)
    rig.run(*rig.step_work())
    require((rig.state("overflow"), rig.state("steps")) == (1, 0), "an overflow is sticky")
    require([device.read(buffer).tobytes() for buffer in kept] == before, "it changes nothing")

    device.write(rig.canvas.count("overflow"), np.zeros(1, np.int32))
    rig.run(*rig.step_work())
    state = [rig.state(field) for field in ("overflow", "steps", "pairs")]
    require(state == [0, 1, needed], "the step is taken once there is room")


def pairs_past_32_bits(harness: Harness) -> None:
    rig, chunks, each = Rig(harness, make_table(_CAMERA, 0), _CAMERA), 3000, 2**32 // 3000 + 1
    rig.set_count(chunks * EMIT_CHUNK)
    chunk_pairs = harness.upload(np.full(chunks, each, np.int32))
    scan, state = rig.launcher.kernel(contracts.SCAN_PAIRS, CHUNK=EMIT_CHUNK), rig.canvas.state
    rig.run(over_items(scan, 1, state=state, chunk_pairs=chunk_pairs, pair_capacity=10**6))
    counts = [rig.state(field) for field in ("overflow", "pairs", "pairs_needed")]
    require(counts == [1, 0, chunks * each], "they are counted, and are an overflow")


def shaking(harness: Harness) -> None:
    """Only faint, visible splats are shaken."""
    table = make_table(_CAMERA, 600)
    table[:, :3] = _CAMERA.unproject(np.full((600, 2), 10), np.repeat([2, 2, -2], 200))
    table[:, layout.OPACITY] = np.repeat([-5, 0, -5], 200)
    rig = StepRig(harness, table)
    rig.change_step(mean_rate=0, noise=0.01)
    rig.run(*rig.step_work())
    spread = 0.01 * (1 + np.exp(-5)) ** -layout.NOISE_SHARPNESS
    moves = (rig.table(rig.parameters)[:, :3] - table[:, :3]) / spread
    compare("the moves' covariance", np.cov(moves[:200].T), np.eye(3), Tolerance(0.25))
    compare("the moves' mean", moves[:200].mean(axis=0), np.zeros(3), Tolerance(0.25))
    require(not moves[200:].any(), "the other splats stay")


def survey_with_nan(harness: Harness) -> None:
    """A splat that is not finite harms no other, and is reported as transparent."""
    table = make_table(_CAMERA, 70)
    table[[3, 4, 5, 6], [0, 3, 7, 10]] = (np.nan, np.inf, np.nan, np.nan)
    rig = StepRig(harness, table)
    rig.run(*rig.step_work())
    is_sound, after = np.isfinite(table).all(axis=1), rig.table(rig.parameters)
    require(np.array_equal(np.isfinite(after).all(axis=1), is_sound), "the others stay finite")

    logits, capacity = after[:, layout.OPACITY], rig.groups * layout.GROUP
    opacities = np.where(is_sound, 1 / (1 + np.exp(-logits)), 0)
    truths: dict[str, Array] = Survey(opacities, *rig.table(rig.statistics).T)._asdict()
    if rig.launcher.choices["decay"] == "host":
        truths["logits"] = logits[:6]  # Up to the first that is NaN.
    columns = {name: harness.allocate((capacity,), np.float32) for name in truths}
    tables = {"parameters": rig.parameters, "statistics": rig.statistics}
    kernel = rig.launcher.kernel(contracts.SURVEY)
    rig.run(over_items(kernel, capacity, state=rig.canvas.state, **tables, **columns))
    for name, truth in truths.items():
        harness.expect(columns[name][: len(truth)], truth)


def resampling(harness: Harness) -> None:
    """It moves parameters and moments together."""
    table, decay = make_table(_CAMERA, 75), 0.003
    table[:2, layout.OPACITY] = (40, -5.5)
    parents = np.repeat(np.arange(75, dtype=np.int32), np.resize([2, 1, 0, 1, 2, 2, 0], 75))
    rig = StepRig(harness, table)
    rig.set_count(len(parents))
    capacity = rig.groups * layout.GROUP
    kept = {"parameters": rig.parameters, "moments": rig.moments, "statistics": rig.statistics}
    new = {name: harness.allocate(old.shape, old.dtype) for name, old in kept.items()}
    if rig.launcher.choices["decay"] == "host":
        logits = faded_logits(table[:, layout.OPACITY], parents, decay)
        fading = {"logits": harness.upload(np.resize(logits, capacity))}
    else:
        fading = {"opacity_decay": harness.upload(np.array([decay], np.float32))}
    rig.run(
        over_items(
            rig.launcher.kernel(contracts.RESAMPLE),
            capacity,
            **new,
            **fading,
            state=rig.canvas.state,
            old_parameters=rig.parameters,
            old_moments=rig.moments,
            parents=harness.upload(np.resize(parents, capacity)),
        )
    )

    is_whole = np.bincount(parents)[parents, None] == 1
    truths = {
        "parameters": reference.resample(table, parents, decay),
        "moments": rig.old_moments[parents].astype(np.float32) * is_whole,
        "statistics": np.zeros((len(parents), layout.STATISTICS_ROWS)),
    }
    for name, truth in truths.items():
        expect(contracts.RESAMPLE, name, rig.table(new[name]), truth)
