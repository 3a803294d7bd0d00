"""What every stage is given: the plan, the float weights, and the cache of finished stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any, Generic, TypeVar

from hwqat.budget.choices import Budget
from hwqat.config.schema import MakingConfig
from hwqat.data.splits import Splits
from hwqat.distributed import collectives
from hwqat.kernels.device import DeviceContext
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weights
from hwqat.output.atomic import files_in
from hwqat.output.atomic import partial as partial_path
from hwqat.output.manifest import measure_file
from hwqat.output.model_folder import STAGES, ModelOutput
from hwqat.output.report import BitAllocation, Stage
from hwqat.output.stage_cache import StageCache
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.pipeline.training_plan import TrainingPlan
from hwqat.plan_log import PlanLog
from hwqat.targets.destination import check_free_disk
from hwqat.targets.saving import read_weights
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

    config: MakingConfig
    log: PlanLog
    setup: ModelSetup
    data: Splits
    stages: Sequence[Stage]
    """The models to make, in their order."""
    identity: Callable[[], Identity]
    imitates: bool
    """Whether the run only imitates the float model. It then ships whichever of its models does that best."""
    disk_bytes: float
    budget: Budget | None = None
    training: TrainingPlan | None = None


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
        """Check the disk, fetch the model, and open the cache for what is made from that model."""
        source, context = plan.setup.source, plan.setup.context

        def check_disk_and_read_files() -> dict[str, object]:
            finished = sum(path.stat().st_size for path in files_in(output / STAGES))
            check_free_disk(output.root, plan.disk_bytes - finished, "the run")
            paths = (path for folder in source.folders for one in SOURCE_FILES for path in folder.glob(one))
            return {f"{source.folders.index(path.parent)}/{path.name}": measure_file(path) for path in paths}

        files, resumed = (
            collectives.on_lead(check_disk_and_read_files),
            plan.training and plan.training.resumed,
        )
        cache = StageCache(output, pinned=resumed.stages if resumed else {})
        cache = cache.given(
            version("hwqat"), files, context.dtype_name, context.kernels.native, plan.data.image_options
        )
        (weights := Lazy(read_weights, source))()  # a model that cannot be read ends the run here
        for line in source.notes():
            plan.log.note(line)
        memory = replace(context.memory, spill=Spill(partial_path(output / "spill")))
        setup = replace(plan.setup, context=replace(context, memory=memory))
        return cls(plan, setup, output, cache, weights, resumed.allocation if resumed else None)

    @property
    def context(self) -> DeviceContext:
        return self.setup.context
