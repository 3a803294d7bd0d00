"""The one pipeline of every recipe that makes a model, whether it trains or only quantizes."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hwqat.budget.allocation import allotted
from hwqat.calibration.model import CalibrationSet, calibrate_model
from hwqat.config.schema import MakingConfig
from hwqat.data.samples import Corpus
from hwqat.data.splits import Splits
from hwqat.data.validation import with_validation
from hwqat.distributed import collectives, world
from hwqat.evaluation.perplexity import scored_tokens
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weights
from hwqat.output.atomic import make_empty, scratch
from hwqat.output.folder import RUN, STAGES, Output
from hwqat.output.manifest import MANIFEST, Damaged, read_manifest, write_manifest
from hwqat.output.report import BitAllocation, Results, Speed
from hwqat.output.stage_cache import Stages
from hwqat.pipeline import stages, verdict
from hwqat.pipeline.baseline import Baseline, Measured
from hwqat.pipeline.delivery import deliver
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.training import TrainingPlan
from hwqat.planning.context import RunContext
from hwqat.planning.memory import disk_needed
from hwqat.targets.destination import check_free_disk
from hwqat.targets.registry import RUNTIMES
from hwqat.targets.saving import read_weights
from hwqat.terminal import say
from hwqat.train.adapters import save_adapter
from hwqat.train.identity import Identity
from hwqat.train.observers import log_files
from hwqat.train.stored_teacher import bytes_a_token

FLOAT = f"{STAGES}/float"
Models = dict[verdict.Stage, Measured]


@dataclass(frozen=True)
class ModelJob:
    config: MakingConfig
    planned_in: RunContext
    setup: ModelSetup
    as_read: Splits | None
    """Without data, nothing is measured."""
    training: TrainingPlan | None = None
    imitates: bool = False
    """Whether the run only imitates the float model."""
    sizes_self_text: bool = False
    """Whether the plan, and not the user, chose how much text the model writes."""
    spare_limit: int | None = None
    defaults_rate: bool = False
    """Whether the recipe, and not the user, chose the learning rate."""
    defaults_length: bool = False
    """Likewise the number of steps."""
    data: Splits | None = None
    """With the spare rows set apart."""
    resuming: bool = False

    @property
    def chooses(self) -> bool:
        """Whether it ships whichever of its models imitates best. A run goes on as its release began it."""
        return self.imitates and self.setup.relative_scales

    def with_data(self, as_read: Splits) -> "ModelJob":
        log, data = self.planned_in.log, replace(as_read, validation=Corpus())
        if self.chooses:
            data = with_validation(as_read, self.spare_limit, log)
        return replace(self, as_read=as_read, data=data)

    def reserve(self, output: Output) -> None:
        plan = self.training
        names = ["adapter"] * self._saves_adapter + (log_files(plan.config) if plan else [])
        if runtime := RUNTIMES.get(self.config.target):
            names += runtime.files + runtime.for_towers * bool(self.setup.source.structure.towers)
        output.reserve(names, plan.steps if plan else 0)
        for source in self.setup.source, *([plan.frozen.source] if plan and plan.frozen else []):
            if source.adapter:
                output.protect_base(source.name)

    def run(self, output: Output) -> Results:
        needed = disk_needed(self.setup, self.config.target in RUNTIMES) - output.stage_bytes()
        if self.training and self.data and (count := self.training.config.train.teacher_top_k):
            needed += bytes_a_token(count) * min(self.training.tokens(self.data), self.data.train_tokens)
        collectives.on_lead(lambda: check_free_disk(output / ".", needed, "the run"))
        if output.stages_run() is None:
            Stages(output).keep_record(RUN, self.identity.model_dump(mode="json"))
        context = replace(self.setup.context, spill=Spill(output.spill_folder))
        return replace(self, setup=replace(self.setup, context=context))._make(output)

    def goes_on_with_stages(self, output: Output) -> bool:
        """Whether those in the folder are this run's."""
        then = output.stages_run()
        return then is not None and self.continues(Identity.model_validate(then))

    def _make(self, output: Output) -> Results:
        weights, plan, log, speed = read_weights(self.setup.source), self.training, self.planned_in.log, None
        for line in self.setup.source.notes():
            log.note(line)
        start, data, study = self._baseline(weights, self.data, output) if self.data else (None, None, None)
        setup = self._settled(allotment := start.allotment if start else None)
        experts = None
        models: Models = {"ptq": start.rounded} if start and start.rounded else {}
        last: verdict.Stage = "trained" if plan else "calibrated" if setup.calibration_tokens else "ptq"
        if plan and start and data:
            plan = plan.with_stored_teacher(setup, weights, data)
            student, teacher = plan.build(setup, weights)
            model = student.module
            if setup.calibration_tokens and setup.relative_scales:
                models["calibrated"] = self._calibrated(model, weights, study, start, data, output)
                experts = models["calibrated"].experts
            del weights, study
            if not self.imitates:
                stages.stop_at(model, data.turn_ends, log, setup.source.tokenizer)
            setup.context.backend.release_memory()
            with setup.context.timing("training"):
                trainer = plan.start(setup, student, teacher, data)
                speed = plan.train(trainer, self.identity, allotment, output)
            del teacher, trainer  # it makes room for the model that is loaded back
        else:
            model = setup.on_host(weights)
            if setup.calibration_tokens and data:
                kept = Stages(output)
                experts = calibrate_model(
                    model, study or stages.study(setup, weights, data.train, log, kept), kept, True
                )
            del study
        say("Saving the model and loading it back")
        saved = stages.save(model, setup, _emptied(output / "model"))
        models[last] = stages.measure(saved, setup, start, data, write=True)
        del saved
        if (shipped := verdict.best(models)) != last:
            model = None
            models[shipped] = self._fall_back(shipped, models[shipped], start, data, output)
        elif self._saves_adapter:
            save_adapter(model, setup.source, _emptied(output / "adapter"))
        results = self._results(models, shipped, start, data, speed)
        if experts and experts.total and shipped != "ptq":
            results = results.model_copy(update={"experts": experts})
            if experts.unreached:
                log.note(
                    f"Calibration sent no token to {experts.unreached:,} of {experts.total:,} experts, which "
                    "are rounded by their weights alone."
                )
        del model
        setup.context.backend.release_memory()
        target = None
        if self.config.target in RUNTIMES:
            with setup.context.timing("exporting"):
                target = deliver(self.config, output)
        if setup.quant and setup.quant.budget:
            over = verdict.size_warnings(
                Path(target.path) if target else output / "model", setup.quant.budget
            )
            results = results.model_copy(update={"warnings": [*(results.warnings or ()), *over] or None})
        return results.model_copy(update={"model": str(output / "model"), "target": target})

    @property
    def _saves_adapter(self) -> bool:
        return bool(self.setup.lora) and not self.setup.calibration_tokens

    def _settled(self, allotment: BitAllocation | None) -> ModelSetup:
        """With the schemes that a budget was spent on."""
        quant, log = self.setup.quant, self.planned_in.log
        return (
            replace(self.setup, quant=allotted(quant, allotment, log)) if quant and allotment else self.setup
        )

    def _baseline(
        self, weights: Weights, data: Splits, output: Output
    ) -> tuple[Baseline, Splits, CalibrationSet | None]:
        """With the data, now whole. Both are stored, and a later start takes them from there.

        Any study that a budget needed comes too, since calibration needs the same.
        """
        setup, study, kept = self.setup, None, Stages(output)
        place = ".baseline" if self.training else f"{STAGES}/baseline"  # a finished run may be trained on
        allotment = self.training.resumed.allotment if self.training and self.training.resumed else None
        if (self.resuming or not self.training) and (stored := self._recalled(output / place)):
            baseline, self_text = stored
            return (
                replace(baseline, allotment=allotment or baseline.allotment),
                data.with_self(self_text),
                None,
            )
        baseline, self_text = self._recalled(output / FLOAT) or self._measure_float(weights, data, output)
        data = data.with_self(self_text)
        if setup.quant and setup.quant.budget and not allotment:
            study = stages.study(setup, weights, data.train, self.planned_in.log, kept)
            allotment = stages.spend_budget(setup, study, kept)
        setup, baseline = self._settled(allotment), replace(baseline, allotment=allotment)
        if setup.quant and setup.quant.budget:
            say(f"The budget goes to {setup.quant.assignment}")
        if setup.quant and (self.training or setup.calibration_tokens):  # else the result is just that
            say("Measuring round-to-nearest")
            with scratch(output / "rounded") as folder:
                saved = stages.save_rounded(setup, weights, folder)
                baseline = replace(
                    baseline, rounded=stages.measure(saved, setup, baseline, data, write=False)
                )
        if self.training or setup.calibration_tokens:
            with output.caching(place) as folder:
                baseline.store(folder, self_text, self.identity)
        return baseline, data, study

    def _recalled(self, folder: Path) -> tuple[Baseline, Corpus] | None:
        if stored := Baseline.recall(folder, self.setup.context.matmul):
            baseline, self_text, then = stored
            if self.continues(then) and bool(baseline.spare_predictions) == self.chooses:
                return baseline, self_text
        return None

    def _measure_float(self, weights: Weights, data: Splits, output: Output) -> tuple[Baseline, Corpus]:
        setup, model = self.setup, stages.float_model(self.setup, weights)
        self_text = stages.self_text(model, setup, data, self.config.seed, Stages(output))
        baseline = stages.measure_float(
            model, setup.source, data.with_self(self_text), self.config.report_samples
        )
        if setup.quant and setup.quant.budget:  # long work comes before the whole baseline is stored
            with output.caching(FLOAT) as folder:
                baseline.store(folder, self_text, self.identity)
        return baseline, self_text

    def _calibrated(
        self,
        model: Any,
        weights: Weights,
        study: CalibrationSet | None,
        start: Baseline,
        data: Splits,
        output: Output,
    ) -> Measured:
        """Calibrate and measure the model that will be trained, and keep a copy if the run may ship that."""
        assert self.training is not None
        if self.training.resumed:  # the checkpoint has the weights
            with suppress(Damaged):
                record = read_manifest(output / ".calibrated")
                if self.continues(Identity.model_validate(record["run"])):
                    return Measured.model_validate(record["measured"])
        setup, kept = self._settled(start.allotment), Stages(output)
        experts = calibrate_model(
            model, study or stages.study(setup, weights, data.train, self.planned_in.log, kept), kept
        )
        say("Measuring the calibrated model")
        with output.caching(".calibrated") as folder:
            measured = stages.measure(stages.save(model, setup, folder), setup, start, data, write=False)
            measured = measured.model_copy(update={"experts": experts})
            if not self.imitates:
                _emptied(folder)
            write_manifest(
                folder, {"measured": measured.model_dump(), "run": self.identity.model_dump(mode="json")}
            )
        return measured

    def _fall_back(
        self,
        stage: verdict.Stage,
        measured: Measured,
        start: Baseline | None,
        data: Splits | None,
        output: Output,
    ) -> Measured:
        """Make that earlier model the result."""
        say(f"Saving the model from {verdict.NAMES[stage]} instead")
        setup, folder = self._settled(start.allotment if start else None), _emptied(output / "model")
        if stage == "ptq":
            saved = stages.save_rounded(setup, read_weights(setup.source), folder)
        else:
            others = shutil.ignore_patterns(MANIFEST, ".*")
            collectives.on_lead(
                lambda: shutil.copytree(output / ".calibrated", folder, ignore=others, dirs_exist_ok=True)
            )
            saved = stages.reopen(folder, setup, measured)
        return stages.with_samples(measured, saved, setup, start, data)

    def _results(
        self,
        models: Models,
        shipped: verdict.Stage,
        start: Baseline | None,
        data: Splits | None,
        speed: Speed | None,
    ) -> Results:
        result, quality, warnings = models[shipped], None, []
        if start and data:
            tokens = scored_tokens(data.held_out)
            quality = verdict.quality_of(models, shipped, start, data.description, tokens, self.imitates)
            if self.chooses:
                warnings = verdict.imitation_warnings(models, shipped, self.config)
            elif self.training:
                warnings = verdict.learning_warnings(quality, self.config, self.training.objective.pairs)
        if self._saves_adapter and shipped != "trained":
            warnings.append("The adapter is not saved, since it is not part of that model.")
        return Results(
            warnings=warnings or None,
            speed=speed,
            quality=quality,
            samples=result.samples or None,
            layers=result.layers,
            quantized_share=result.quantized_share,
            estimates=(start.allotment.estimates or None) if start and start.allotment else None,
        )

    @cached_property
    def identity(self) -> Identity:
        plan, source = self.training, self.setup.source
        inputs = {"model": source.fingerprint()} | (self.as_read.fingerprints() if self.as_read else {})
        if plan and plan.frozen and plan.frozen.source is not source:
            inputs["teacher"] = plan.frozen.source.fingerprint()
        return Identity(
            recipe=self.planned_in.recipe,
            backend=self.setup.context.backend.name,
            ranks=world.size(),
            rows_per_step=plan.rows_per_step if plan else 0,
            steps=plan.steps if plan else 0,
            settings=self._settled_config().model_dump(mode="json"),
            inputs=inputs,
        )

    def continues(self, then: Identity) -> bool:
        return then.recipe == self.identity.recipe and not then.conflicts(self.identity, self.changes(then))

    def _settled_config(self) -> Any:
        return self.config.model_copy(update={"dtype": self.setup.context.dtype_name})

    def changes(self, then: Identity) -> dict[str, tuple[Any, Any]]:
        return then.changed_settings(self._settled_config())


def _emptied(folder: Path) -> Path:
    collectives.wait()
    collectives.on_lead(lambda: make_empty(folder))
    return folder
