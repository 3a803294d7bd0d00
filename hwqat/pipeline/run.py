"""What every stage is given: the plan, the float weights, and the cache of finished stages."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, Generic, TypeVar

from hwqat.budget.choices import Budget
from hwqat.config.schema import MakingConfig
from hwqat.data.splits import Splits
from hwqat.distributed import collectives, world
from hwqat.evaluation.tasks import PlannedTasks
from hwqat.kernels.device import DeviceContext
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weights
from hwqat.output.atomic import partial as partial_path
from hwqat.output.manifest import measure_file
from hwqat.output.model_folder import ModelOutput
from hwqat.output.report import BitAllocation, Origin, Stage
from hwqat.output.stage_cache import StageCache
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.training_plan import TrainingPlan
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.train.checkpoints import Checkpoint
from hwqat.train.identity import Identity

Value = TypeVar("Value")
SOURCE_FILES = "*.safetensors", "*model*.bin", "*.json", "*.jinja", "*.model", "*.py"


class Lazy(Generic[Value]):
    """A value that is made when it is first called for. Its last reader releases it, to free its memory."""

    def __init__(self, make: Callable[..., Value], *arguments: Any) -> None:
        self._make, self._made = partial(make, *arguments), list[Value]()

    def __call__(self) -> Value:
        self._made = self._made or [self._make()]
        return self._made[0]

    def release(self) -> None:
        self._made = []


@dataclass(frozen=True)
class RunPlan:
    """All that was decided before any weight was read."""

    recipe: str
    config: MakingConfig
    log: PlanLog
    setup: ModelSetup
    budget: Budget | None
    data: Splits
    imitates: bool
    """Whether the run only imitates the float model. It then ships whichever of its models does that best."""
    training: TrainingPlan | None = None
    tokenizer: Any = None
    """The result's, if its chat template is not the source's."""
    tasks: PlannedTasks | None = None

    @property
    def origin(self) -> Origin:
        """The result's."""
        origin = self.setup.source.origin
        return origin.finetuned() if self.training and not self.imitates else origin

    @property
    def resumed(self) -> Checkpoint | None:
        return self.training.resumed if self.training else None

    @property
    def sources(self) -> list[ModelSource]:
        """The model, and any other that teaches it."""
        frozen = self.training.frozen if self.training else None
        return list(dict.fromkeys(one.source for one in (self.setup, frozen) if one))

    @property
    def stages(self) -> list[Stage]:
        """The models to make, in order. A resumed run calibrates again only if it may ship the result."""
        is_wanted = self.imitates or not self.resumed or "calibrated" in self.resumed.stages
        calibrates = self.setup.calibration_tokens and is_wanted
        wanted: dict[Stage, object] = {
            "ptq": self.setup.quant,
            "calibrated": calibrates,
            "trained": self.training,
        }
        return [name for name in wanted if wanted[name]]

    @property
    def settled_config(self) -> MakingConfig:
        return self.config.model_copy(update={"dtype": self.setup.context.dtype_name})

    @cached_property
    def identity(self) -> Identity:
        """What `--resume` compares. It needs the model's files, which a dry run does not fetch."""
        inputs = {
            key: one.fingerprint() for key, one in zip(("model", "teacher"), self.sources, strict=False)
        }
        inputs["model's config.json"] = zlib.crc32(
            (self.setup.source.folders[0] / "config.json").read_bytes()
        )
        return Identity(
            recipe=self.recipe,
            backend=self.setup.context.backend.name,
            ranks=world.size(),
            rows_per_step=self.training.rows_per_step if self.training else 0,
            steps=self.training.steps if self.training else 0,
            settings=self.settled_config.model_dump(mode="json"),
            inputs=inputs | self.data.checksums,
        )


@dataclass(frozen=True)
class Run:
    plan: RunPlan
    setup: ModelSetup
    """The plan's, with the schemes of any `allocation`."""
    output: ModelOutput
    cache: StageCache
    weights: Lazy[Weights]
    """The float model's. Every model of the run is assembled from this one load."""
    allocation: BitAllocation | None = None

    @classmethod
    def start(cls, plan: RunPlan, output: ModelOutput) -> "Run":
        """Fetch the model, and open the cache for what is made from its files."""
        source, context, resumed = plan.setup.source, plan.setup.context, plan.resumed
        cache = StageCache(output, pinned=resumed.stages if resumed else {})
        files = collectives.on_lead(lambda: _checksums(source))
        cache = cache.given(version("hwqat"), files, context.dtype_name, context.kernels.native)
        cache = cache.given(plan.data.image_options)
        (weights := Lazy(read_weights, source))()  # a model that cannot be read ends the run here
        for line in source.notes():
            plan.log.note(line)
        memory = replace(context.memory, spill=Spill(partial_path(output / "spill")))
        setup = replace(plan.setup, context=replace(context, memory=memory))
        return cls(plan, setup, output, cache, weights, resumed.allocation if resumed else None)

    @property
    def context(self) -> DeviceContext:
        return self.setup.context


def _checksums(source: ModelSource) -> list[dict[str, object]]:
    read = ({one.name: one for form in SOURCE_FILES for one in at.glob(form)} for at in source.folders)
    return [
        {name: measure_file(one) for name, one in files.items()} for files in (*read, source.carried_files)
    ]
