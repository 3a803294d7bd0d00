"""The one pipeline of every recipe that makes a model, whether it trains or only quantizes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hwqat.config.schema import MakingConfig
from hwqat.data.samples import Corpus
from hwqat.data.splits import SELF_ROWS, Splits
from hwqat.distributed import world
from hwqat.errors import UserError
from hwqat.models.adapters import save_adapter
from hwqat.models.weights import Weights
from hwqat.output.atomic import publishing
from hwqat.output.folder import Output
from hwqat.output.report import Results
from hwqat.pipeline import stages
from hwqat.pipeline.baseline import Baseline
from hwqat.pipeline.context import RunContext
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.self_text import write_self_text
from hwqat.pipeline.training import TrainingPlan
from hwqat.targets.saving import read_weights
from hwqat.train.checkpoints import newest_checkpoint
from hwqat.train.identity import BATCH, Identity


@dataclass(frozen=True)
class ModelJob:
    config: MakingConfig
    planned_in: RunContext
    setup: ModelSetup
    data: Splits | None
    """Without data, nothing is measured."""
    training: TrainingPlan | None = None
    imitates: bool = False
    """Whether the run only imitates the float model, so that the report may say what it recovered."""
    sizes_self_text: bool = False
    """Whether the plan, and not the user, chose how much text the model writes."""
    resuming: bool = False

    def run(self, output: Output) -> Results:
        setup, plan, log, speed = self.setup, self.training, self.planned_in.log, None
        weights = read_weights(setup.source)
        baseline, data = self._baseline(weights, self.data, output) if self.data else (None, None)
        if plan and data:
            trainer = plan.start(setup, weights, data, log)
            del weights
            model, speed = trainer.model.module, plan.train(trainer, self.identity, output)
            del trainer  # the teacher makes room for the model that is loaded back
        else:
            model = setup.on_host(weights)
            if setup.calibration_tokens and data:
                stages.calibrate(model, setup, weights, data.train, log)
        with publishing(output / "model") as folder:  # which appears only once it is verified and measured
            saved, results = stages.save(model, setup, folder), Results()
            if baseline and data:
                results = stages.measure_result(saved, setup, baseline, data, self.imitates)
            if setup.lora and not setup.calibration_tokens:
                with publishing(output / "adapter") as adapter:
                    save_adapter(model, setup.source, adapter)
        sizes = {"layers": saved.layers, "quantized_share": saved.quantized_share}
        return results.model_copy(update={"model": str(output / "model"), "speed": speed, **sizes})

    def _baseline(self, weights: Weights, data: Splits, output: Output) -> tuple[Baseline, Splits]:
        """With the data, now whole. A training run stores both, and a later start takes them from there."""
        setup, folder = self.setup, output / ".baseline"
        if self.resuming and (stored := Baseline.recall(folder, setup.context.matmul)):
            baseline, self_text, then = stored
            if then.recipe == self.identity.recipe and not then.conflicts(self.identity, self._changes(then)):
                return baseline, data.with_self(self_text)
        model = stages.float_model(setup, weights)
        self_text = Corpus(write_self_text(model, setup.source.tokenizer, data, self.config.seed))
        data = data.with_self(self_text)
        baseline = stages.measure_float(model, setup.source, data.held_out, self.config.report_samples)
        del model
        if setup.quant and (self.training or setup.calibration_tokens):  # else the result is just that
            baseline = stages.measure_rounded(setup, weights, baseline, data.held_out, output / "rounded")
        if self.training:
            baseline.store(folder, self_text, self.identity)
        return baseline, data

    @cached_property
    def identity(self) -> Identity:
        plan, source = self.training, self.setup.source
        assert plan is not None
        assert self.data is not None
        inputs = {"model": source.fingerprint()} | self.data.fingerprints()
        if plan.frozen and plan.frozen.source is not source:
            inputs["teacher"] = plan.frozen.source.fingerprint()
        return Identity(
            recipe=self.planned_in.recipe,
            backend=self.setup.context.backend.name,
            ranks=world.size(),
            rows_per_step=plan.rows_per_step,
            steps=plan.steps,
            settings=self._settled_config().model_dump(mode="json"),
            inputs=inputs,
        )

    def resumed(self, output: Output) -> "ModelJob":
        """The job that continues from the newest whole checkpoint. Refuses what would make it another run."""
        log, plan, data, job = self.planned_in.log, self.training, self.data, replace(self, resuming=True)
        assert plan is not None
        assert data is not None
        if (checkpoint := newest_checkpoint(output, log.note)) is None:
            log.decide("resume", "there is no checkpoint yet, so the run starts from its first step")
            return job
        then, config, recipe = checkpoint.run, plan.config, output.recipe
        if then.recipe != recipe:
            raise UserError(f"{output.folder} holds a run of {then.recipe}, which {recipe} cannot resume.")
        if self.sizes_self_text:  # the run keeps the text that it has, however long it becomes
            rows = then.settings["data"]["self_rows"]
            config = config.model_copy(update={"data": config.data.model_copy(update={"self_rows": rows})})
            job = replace(job, config=config, data=(data := replace(data, self_rows=rows or SELF_ROWS)))
        changed = job._changes(then)
        # On another number of ranks a step keeps its rows, and each rank accumulates more or fewer of them.
        rows_per_step = plan.rows_per_step if changed.keys() & set(BATCH) else then.rows_per_step
        plan = replace(plan, config=config, resumed=checkpoint)
        job = replace(job, training=plan.with_length(rows_per_step, data, log))
        if conflicts := then.conflicts(job.identity, changed):
            raise UserError(
                "--resume cannot continue with changes that would alter the result:\n"
                + "".join(f"  {line}\n" for line in conflicts)
                + f"--config {output / 'config.yaml'} gives the run's own settings."
            )
        if config.optimizer.in_backward and rows_per_step > world.size() * config.train.batch_size:
            raise UserError(
                f"optimizer.in_backward needs each step's {rows_per_step} rows in one pass. "
                "Raise train.batch_size to hold them, or turn it off."
            )
        log.decide("resume", f"after step {checkpoint.progress.step:,}")
        for line in then.consequences(job.identity, changed):
            log.note(line)
        return job

    def _settled_config(self) -> Any:
        return self.config.model_copy(update={"dtype": self.setup.context.dtype_name})

    def _changes(self, then: Identity) -> dict[str, tuple[Any, Any]]:
        return then.changed_settings(self._settled_config())
