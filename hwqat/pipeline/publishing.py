"""The last stage: the best model becomes the result, with the file for its runtime and the report."""

import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from hwqat.data.templates import prompt_format
from hwqat.distributed import collectives, world
from hwqat.output.falls import falls
from hwqat.output.ledger import free_name
from hwqat.output.report import Description, Endings, Results, Stage, TargetRecord, TaskScores
from hwqat.pipeline import verdict
from hwqat.pipeline.answering import compare_endings
from hwqat.pipeline.measuring import Candidate, Measured, Reference, reopened, write_samples
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.run import Lazy, Run
from hwqat.pipeline.task_scores import change_of_answers, changes_of_tasks, find_mistakes
from hwqat.sources.source import ModelSource
from hwqat.sources.tokenizer import save_tokenizer
from hwqat.targets.exporting import checked_target, write_checked
from hwqat.targets.registry import RUNTIMES, find_target
from hwqat.terminal import say


def publish(
    run: Run,
    reference: Reference,
    candidates: Mapping[Stage, Candidate],
    shipped: Stage,
    float_endings: Endings | None,
    float_tasks: TaskScores | None,
) -> Results:
    run.weights.release()
    folder, models = run.output / "model", {stage: one.measured for stage, one in candidates.items()}
    run.cache.take_files(candidates[shipped].entry, folder)
    if run.setup.saves_adapter and shipped == "trained":
        collectives.on_lead(lambda: (folder / "adapter").rename(run.output / "adapter"))
    if run.plan.tokenizer is not None:
        for place in filter(Path.is_dir, (folder, run.output / "adapter")):
            collectives.on_lead(partial(save_tokenizer, run.plan.tokenizer, place))
    tried = _try_out(run, reference, models[shipped], float_endings, float_tasks)
    experts = models["calibrated"].experts if "calibrated" in models and shipped != "ptq" else None
    if experts and experts.unreached:
        run.plan.log.note(
            f"Calibration sent no token to {experts.unreached:,} of {experts.total:,} experts, which "
            "are rounded by their weights alone."
        )
    target, label = None, _label(run.setup)
    if run.plan.config.target in RUNTIMES:
        with run.context.stage("exporting"):
            target, label = collectives.on_lead(lambda: _export(run, label))
    quality = verdict.quality_of(run.plan, reference, models, shipped)
    weights = Path(target.path) if target else folder
    warnings = [*verdict.warnings(run.plan, models, shipped, weights, quality), *falls(tried.changes or ())]
    tokenizer = run.setup.source.tokenizer if run.plan.tokenizer is None else run.plan.tokenizer
    return Results(
        **{key: value for key, value in tried if value},
        model=str(folder),
        target=target,
        warnings=warnings or None,
        speed=models["trained"].speed if "trained" in models else None,
        quality=quality,
        layers=models[shipped].layers,
        quantized_share=models[shipped].quantized_share,
        estimates=(run.allocation and run.allocation.estimates) or None,
        experts=experts if experts and experts.total else None,
        description=Description(origin=run.plan.origin, label=label, prompt_format=prompt_format(tokenizer)),
    )


def _try_out(
    run: Run,
    reference: Reference,
    measured: Measured,
    float_endings: Endings | None,
    float_tasks: TaskScores | None,
) -> Results:
    """Return what the result writes, beside what the float model wrote."""
    source = ModelSource(str(run.output / "model"), run.setup.source.trust_remote_code)
    model = Lazy(reopened, run, run.output / "model")
    tasks = run.plan.tasks.run(model(), source.tokenizer) if run.plan.tasks else None
    return Results(
        samples=write_samples(run, reference, model),
        endings=compare_endings(run, float_endings, model, source),
        tasks=tasks,
        float_tasks=float_tasks,
        changes=[*change_of_answers(reference.right, measured.right), *changes_of_tasks(float_tasks, tasks)],
        mistakes=find_mistakes(run, reference, measured.right, model),
    )


def _label(setup: ModelSetup) -> str:
    if not setup.quant:
        return str(setup.source.dtype).removeprefix("torch.")
    return setup.quant.assignment.asked or setup.quant.assignment.main.name


def _export(run: Run, label: str) -> tuple[TargetRecord, str]:
    """Write the runtime's file, and return it with the runtime's name for its type, or else the `label`.

    If that fails, the user still gets the model, under a free name.
    """
    config, output = run.plan.config, run.output
    runtime, budget = RUNTIMES[config.target], run.plan.budget
    context = budget.serving.context if budget and budget.serving else None
    say(f"Writing {runtime.files[0]}")
    try:
        with world.assuming(1, 1):
            source = ModelSource(str(output / "model"), config.trust_remote_code)
            source.origin = run.plan.origin  # its card is not written yet
            target, path = checked_target(find_target(runtime.format), source), output / runtime.files[0]
            if not target.is_file:
                path.mkdir()
            done = write_checked(target, source, path)
            notes = done.notes + target.write_beside(path, context)
    except BaseException:
        kept = (output / "model").rename(free_name(output.root / "model", "kept"))
        command = f"hwqat export {shlex.quote(str(kept))} --format {runtime.format} --output PATH"
        say(f"The model itself is finished, and is kept as {kept}. To try its export again: {command}")
        raise
    record = TargetRecord(
        name=config.target,
        path=str(path),
        bytes=done.bytes,
        checked_by=done.checked_by,
        notes=notes,
        serve_context=context,
    )
    return record, target.file_type(source.assignment) or label
