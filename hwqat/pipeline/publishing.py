"""The last stage: the best model becomes the result, with the file for its runtime and the report."""

import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from hwqat.distributed import collectives, world
from hwqat.output.ledger import free_name
from hwqat.output.report import Endings, Results, Stage, TargetRecord
from hwqat.pipeline import verdict
from hwqat.pipeline.answering import compare_endings
from hwqat.pipeline.measuring import Candidate, Reference, write_samples
from hwqat.pipeline.run import Run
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
) -> Results:
    run.weights.release()
    folder, models = run.output / "model", {stage: one.measured for stage, one in candidates.items()}
    run.cache.take_files(candidates[shipped].entry, folder)
    if run.setup.saves_adapter and shipped == "trained":
        collectives.on_lead(lambda: (folder / "adapter").rename(run.output / "adapter"))
    if run.plan.tokenizer is not None:
        for place in filter(Path.is_dir, (folder, run.output / "adapter")):
            collectives.on_lead(partial(save_tokenizer, run.plan.tokenizer, place))
    samples = write_samples(run, reference, folder)
    endings = compare_endings(run, float_endings, folder)
    experts = models["calibrated"].experts if "calibrated" in models and shipped != "ptq" else None
    if experts and experts.unreached:
        run.plan.log.note(
            f"Calibration sent no token to {experts.unreached:,} of {experts.total:,} experts, which "
            "are rounded by their weights alone."
        )
    target = None
    if run.plan.config.target in RUNTIMES:
        with run.context.stage("exporting"):
            target = collectives.on_lead(lambda: _export(run))
    quality = verdict.quality_of(run.plan, reference, models, shipped)
    return Results(
        model=str(folder),
        target=target,
        warnings=verdict.warnings(run.plan, models, shipped, Path(target.path) if target else folder, quality)
        or None,
        speed=models["trained"].speed if "trained" in models else None,
        quality=quality,
        samples=samples or None,
        endings=endings,
        layers=models[shipped].layers,
        quantized_share=models[shipped].quantized_share,
        estimates=(run.allocation and run.allocation.estimates) or None,
        experts=experts if experts and experts.total else None,
    )


def _export(run: Run) -> TargetRecord:
    """Write the runtime's file. If that fails, the user still gets the model, under a free name."""
    config, output = run.plan.config, run.output
    runtime = RUNTIMES[config.target]
    say(f"Writing {runtime.files[0]}")
    try:
        with world.assuming(1, 1):
            source = ModelSource(str(output / "model"), config.trust_remote_code)
            target, path = checked_target(find_target(runtime.format), source), output / runtime.files[0]
            if not target.is_file:
                path.mkdir()
            done = write_checked(target, source, path)
            notes = done.notes + target.write_beside(path)
    except BaseException:
        kept = (output / "model").rename(free_name(output.root / "model", "kept"))
        command = f"hwqat export {shlex.quote(str(kept))} --format {runtime.format} --output PATH"
        say(f"The model itself is finished, and is kept as {kept}. To try its export again: {command}")
        raise
    return TargetRecord(
        name=config.target, path=str(path), bytes=done.bytes, checked_by=done.checked_by, notes=notes
    )
