"""The training stage."""

from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hwqat.data.batches import deal
from hwqat.data.splits import Splits
from hwqat.distributed import world
from hwqat.errors import Stopped
from hwqat.output.atomic import make_empty
from hwqat.output.report import Speed
from hwqat.pipeline.measuring import Candidate, Reference, candidate
from hwqat.pipeline.quantizing import Calibration
from hwqat.pipeline.run import Run
from hwqat.pipeline.training_plan import TrainingPlan
from hwqat.signals import stopping_later
from hwqat.sources.generation_settings import listed, with_stops
from hwqat.targets.registry import RUNTIMES
from hwqat.targets.saving import Saved, read_weights
from hwqat.terminal import progress, say
from hwqat.train.adapters import save_adapter
from hwqat.train.checkpoints import Checkpoints
from hwqat.train.objectives import Distill, StoredDistill
from hwqat.train.observers import observing
from hwqat.train.stored_teacher import StoredTeacher

REPORT_BYTES = 200_000


def train(run: Run, reference: Reference, data: Splits, calibration: Calibration) -> Candidate:
    """Train from the checkpoint, or else from the calibrated weights, or else from the float ones."""
    return candidate(
        run, reference, partial(run.cache.store, "trained"), partial(_train_and_save, run, data, calibration)
    )


def _train_and_save(
    run: Run, data: Splits, calibration: Calibration, folder: Path
) -> tuple[Saved, dict[str, Any]]:
    """Return the saved model. The last checkpoint comes after it, and so cannot take its room."""
    assert run.plan.training is not None
    plan, note = _with_stored_teacher(run, run.plan.training, data), run.plan.log.note
    with run.context.stage("training"):
        trainer = plan.trainer(run.setup, run.weights(), data, [] if plan.resumed else calibration())
        calibration.release()
        run.weights.release()
        if not run.plan.imitates:
            _stop_at_turn_ends(run, trainer.model.module, data)
        steps, backend = range(plan.done.step, plan.steps), run.context.backend
        checkpoints = Checkpoints(
            run.output, plan.config.train, run.plan.identity, run.allocation, steps.start
        )
        with stopping_later() as signals:
            with observing(plan.config, steps, run.output, backend) as observe:
                done, peak = trainer.run(plan.done, observe, checkpoints, signals)
            trainer.frozen = None
            try:
                saved = _save(run, trainer.model.module, folder)
            except Exception:
                if world.size() == 1:  # other ranks may not have failed, and would not join
                    make_empty(folder)
                    checkpoints.save_last(done, trainer.write, 0, note)
                raise
            checkpoints.save_last(done, trainer.write, _bytes_to_finish(run, saved), note)
            trainer.stop_if_asked(done, checkpoints, signals)
        if signals:  # it came too late for the ranks to agree on
            raise Stopped(signals[0])
        trainer.updater.close()
    speed = Speed(
        steps=done.step,
        tokens=done.tokens,
        seconds=done.seconds,
        tokens_per_second=done.tokens / done.seconds,
        peak_memory_bytes=peak,
    )
    return saved, {"speed": speed}


def _save(run: Run, model: Any, folder: Path) -> Saved:
    say("Saving the model and loading it back")
    saved = run.setup.save(model, folder)
    if run.setup.saves_adapter:
        save_adapter(model, run.setup.source, folder / "adapter")
    return saved


def _bytes_to_finish(run: Run, saved: Saved) -> int:
    """Return the room for the report, a runtime's file, a copy of a better stage, and a spilled model."""
    exports = run.plan.config.target in RUNTIMES
    return REPORT_BYTES + saved.bytes * (exports + run.plan.imitates + bool(exports or run.setup.quant))


def _with_stored_teacher(run: Run, plan: TrainingPlan, data: Splits) -> TrainingPlan:
    """Return the plan that does without its teacher, if the config asks for that.

    Each rank stores the teacher's predictions for the rows that are dealt to it in the steps that are left.
    """
    if not (count := plan.config.train.teacher_top_k):
        return plan
    assert plan.frozen is not None
    assert isinstance(plan.objective, Distill)
    source, structure = plan.frozen.source, run.setup.source.structure
    weights = run.weights() if source is run.setup.source else read_weights(source)
    teacher = replace(run.setup, source=source, sharding=None).float_model(weights)
    vocabulary = structure.shapes[f"{structure.head}.weight"][0]
    stored, order = StoredTeacher(count, vocabulary, run.context.memory.spill.made_folder()), plan.order(data)
    steps = range(plan.done.step, plan.steps)
    validated = [list(data.held_out)] if plan.config.train.eval_every else []
    with progress("Asking the teacher", len(steps) + len(validated)) as advance:
        for rows in chain(map(order.rows, steps), validated):
            for some in deal(rows, plan.config.train.batch_size, world.rank(), world.size()):
                for row in some or rows[:1]:  # as the trainer takes them
                    stored.add(teacher, row)
            advance("")
    return replace(plan, objective=StoredDistill(stored, plan.objective.kl_share), frozen=None)


def _stop_at_turn_ends(run: Run, model: Any, data: Splits) -> None:
    """Make generation stop at the tokens that the model learns to end its turns with."""
    stops = listed(model.generation_config.eos_token_id)
    if new := sorted(data.turn_ends - set(stops)):
        model.generation_config = with_stops(model.generation_config, [*new, *stops])
        names = " and ".join(run.setup.source.tokenizer.convert_ids_to_tokens(new))
        run.plan.log.note(
            f"The model learns to end its turns with {names}, which is added to its eos_token_id."
        )
