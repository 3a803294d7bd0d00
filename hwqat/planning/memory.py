"""`max_memory`: choosing how a run holds its models so that it fits, or refusing it before any work."""

from dataclasses import dataclass, replace
from math import ceil

from hwqat.config.schema import MakingConfig
from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.planning.context import RunContext
from hwqat.planning.costs import stage_bytes
from hwqat.planning.methods import LEARN, Method
from hwqat.planning.step_memory import Estimate, Settings, as_overrides

# An estimate may be this much too high, and swap may help, so without max_memory such a run is let start.
DOUBT = 1.25


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a run may hold on its device."""

    size: float
    is_asked_for: bool
    process: int
    """Those that are gone before the run starts."""

    @classmethod
    def of(cls, config: MakingConfig, run: RunContext) -> "MemoryBudget":
        run.context.memory.release()
        stats, is_host = run.context.backend.memory_stats(), run.context.device == HOST
        has = (stats.free + (stats.reserved or 0) if stats.free is not None else stats.total) or float("inf")
        size = config.max_memory or has / (world.local_size() if is_host else 1)
        if config.max_memory and config.max_memory > has:
            run.log.note(f"max_memory is more than the {_gb(has)} that the device has.")
        # Every rank must choose alike.
        least, process = collectives.largest([-size, (stats.allocated or 0) * is_host])
        return cls(-least, bool(config.max_memory), int(process))

    @property
    def limit(self) -> float:
        """The most that a run is let start with."""
        return self.size if self.is_asked_for else DOUBT * self.size

    def describe(self, needed: float) -> str:
        return (
            f"about {needed / 1e9:.1f}{f' of {self.size / 1e9:.1f}' * (self.size < float('inf'))} GB a device"
        )

    def refuse_unless_it_holds(self, needed: float, advice: str, run: RunContext) -> None:
        if needed <= self.size:
            return
        if needed > self.limit and (self.is_asked_for or not run.is_dry):
            limit = (
                f"max_memory is {_gb(self.size)}" if self.is_asked_for else f"the device has {_gb(self.size)}"
            )
            enough = f"max_memory={ceil(needed / 1e8) / 10}GB lets it start."
            raise UserError(
                f"The run needs about {_gb(needed)}, and {limit}. {advice} {enough}".replace("  ", " ")
            )
        run.log.note(f"The run may not fit. {advice}".strip())


def _placed(
    setup: ModelSetup, budget: MemoryBudget, measures: bool, step: float = 0
) -> tuple[ModelSetup, dict[str, float]]:
    """Return the setup with the quickest memory plan that fits, and the peak of each stage under that.

    `step` is the peak of a training step. Holding all blocks, and on a CPU the whole float model, gain too
    little to be worth a peak above that, unless the device has plenty to spare.
    """
    context, is_host = setup.context, setup.context.device == HOST
    cheap = min(budget.size, max(step, budget.size / 4)) if step else 0
    whole, streamed = (replace(context.memory, streams_blocks=streams) for streams in (False, True))
    usual = streamed if is_host and setup.sharding else whole
    options = [(replace(usual, holds_blocks=True), cheap), (usual, cheap if is_host else budget.size)]
    for memory in (streamed,) if is_host else (whole,) if setup.sharding else (whole, streamed):
        options += [(memory, budget.size), (replace(memory, spills_activations=True), budget.size)]
    for memory, most in options:
        peaks = {name: budget.process + size for name, size in stage_bytes(setup, memory, measures).items()}
        if max(peaks.values(), default=0) <= most:
            break
    # On a CPU the KV cache is in a file, and shares the room with the weights' pages.
    cache = budget.size / 2 if is_host else (budget.size - peaks.get("measuring", 0)) * 0.8
    size = setup.source.structure.parameters * frozen_dtype(setup.source, context).itemsize
    memory = replace(memory, kv_cache_bytes=cache, whole_on_each_rank=size <= budget.size / 2)
    return replace(setup, context=replace(context, memory=memory)), peaks


def fit_quantizing(config: MakingConfig, setup: ModelSetup, measures: bool, run: RunContext) -> ModelSetup:
    """Return the setup with a memory plan that fits, or refuse the run."""
    budget = MemoryBudget.of(config, run)
    quickest = max(_placed(setup, replace(budget, size=float("inf")), measures)[1].values())
    setup, peaks = _placed(setup, budget, measures)
    stage, memory = max(peaks, key=peaks.__getitem__), setup.context.memory
    run.log.decide("memory", f"{budget.describe(peaks[stage])}, while {stage}")
    savers = {
        "Activations wait on disk.": memory.spills_activations and setup.calibration_tokens,
        "Only the block that is computing is on the device.": memory.streams_blocks
        and setup.context.device != HOST,
    }
    if (taken := " ".join(line for line in savers if savers[line])) and peaks[stage] <= budget.size:
        run.log.note(f"{taken} With {_gb(quickest)} the run would be quicker, for the same method.")
    less = "" if stage in ("saving", "measuring") else "quant.init=rtn needs less."
    budget.refuse_unless_it_holds(peaks[stage], f"The peak comes while {stage}. {less}", run)
    return setup


@dataclass(frozen=True)
class _Training:
    """A method with the savers that it needs, of those that leave the result alone and that no user set."""

    method: Method
    savers: Settings
    estimate: Estimate
    stages: dict[str, float]

    @classmethod
    def of(
        cls, method: Method, lengths: tuple[int, int | None], budget: MemoryBudget, run: RunContext
    ) -> "_Training":
        estimate = Estimate(method.config, *method.skeletons, *lengths, budget.process)
        savers = estimate.savers_to_fit(budget.size, run.given_keys)
        step = estimate.total(estimate.chosen.under(savers))
        setup, peaks = _placed(method.setup, budget, True, step)
        return cls(method.under(savers, setup), savers, estimate, {"training": step} | peaks)

    @property
    def needed(self) -> float:
        return max(self.stages.values())


def fit_training(asked: Method, row_length: int, sample_length: int | None, run: RunContext) -> Method:
    """Return the method with savers that make it fit, or if none do, a lighter one whose result differs."""
    budget, log, lengths = MemoryBudget.of(asked.config, run), run.log, (row_length, sample_length)
    chosen = first = _Training.of(asked, lengths, budget, run)
    advice = first.estimate.advice(first.estimate.chosen.under(first.savers), budget.size)
    lightest = ""
    for settings in asked.lighter() if first.needed > budget.limit else ():
        other, keys = _Training.of(asked.under(settings), lengths, budget, run), as_overrides(settings)
        if other.needed <= budget.size and not settings.keys() & run.given_keys:
            chosen, lost = other, "train every weight" if LEARN in settings else "consult the teacher itself"
            log.note(f"To fit, the run takes {keys}. With {_gb(first.needed)} it would {lost}.")
            break
        lightest = f" With {keys} it needs about {_gb(other.needed)}."
    estimate, stage = chosen.estimate, max(chosen.stages, key=chosen.stages.__getitem__)
    parts = estimate.parts(estimate.chosen.under(chosen.savers))
    listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)
    detail = f", while {stage}; a step takes {chosen.stages['training'] / 1e9:.1f}"
    log.decide(
        "memory",
        budget.describe(chosen.needed)
        + ("" if stage == "training" else detail)
        + (listed and f" ({listed})"),
    )
    if chosen.savers:
        keys, without = as_overrides(chosen.savers), _gb(estimate.total(estimate.chosen))
        log.note(f"To fit, the run takes {keys}. With {without} it would do without, and be quicker.")
    quantize = (
        " hwqat run quantize calibrates without training, a block at a time." if asked.setup.quant else ""
    )
    budget.refuse_unless_it_holds(chosen.needed, advice + lightest + quantize, run)
    return chosen.method


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
