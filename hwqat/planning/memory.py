"""`max_memory`: choosing how a run holds its models so that it fits, or refusing it before any work."""

from dataclasses import dataclass, replace
from math import ceil

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE
from hwqat.config.schema import MakingConfig
from hwqat.distributed import collectives, world
from hwqat.errors import UserError
from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST
from hwqat.pipeline.model_setup import ModelSetup, Placement
from hwqat.planning.context import RunContext
from hwqat.planning.costs import BlockSizes, calibration_stages, held_blocks
from hwqat.planning.methods import LEARN, Method
from hwqat.planning.step_memory import Estimate, Settings, as_overrides
from hwqat.targets.saving import store_of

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
        run.context.backend.release_memory()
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


def fit_quantizing(config: MakingConfig, setup: ModelSetup, measures: bool, run: RunContext) -> ModelSetup:
    """With the quickest placement that fits. A CPU's blocks always visit, since that costs it little."""
    room, is_host = MemoryBudget.of(config, run), setup.context.device == HOST
    options = [
        Placement(visits=visits, spills_activations=spills)
        for visits in ([True] if is_host else [False, True])
        for spills in (False, True)
    ]

    def peak(placement: Placement) -> tuple[float, str]:
        stages = _quantizing_stages(replace(setup, placement=placement), measures)
        stage = max(stages, key=stages.__getitem__)
        return room.process + _held_on_host(setup) * is_host + stages[stage], stage

    chosen = next((one for one in options if peak(one)[0] <= room.size), options[-1])
    (needed, stage), quickest = peak(chosen), peak(options[0])[0]
    run.log.decide("memory", f"{room.describe(needed)}, while {stage}")
    savers = ["Activations wait on disk."] * (chosen.spills_activations and setup.calibration_tokens > 0)
    savers += ["Only the block that is computing is on the device."] * (chosen.visits and not is_host)
    if savers and needed <= room.size:
        run.log.note(
            f"{' '.join(savers)} With {_gb(quickest)} the run would be quicker, for the same method."
        )
    less = "quant.init=rtn needs less." if "calibrating" in stage or "weighing" in stage else ""
    room.refuse_unless_it_holds(needed, f"The peak comes while {stage}. {less}", run)
    measuring = room.process + _measuring(replace(setup, placement=chosen))
    # On a CPU the cache is in a file, and shares the room with the weights' pages.
    cache = room.size / 2 if is_host else (room.size - measuring) * 0.8
    return replace(setup, placement=replace(chosen, cache_bytes=cache))


@dataclass(frozen=True)
class _Training:
    """A method with the savers that it needs, of those that leave the result alone and that no user set."""

    method: Method
    savers: Settings
    estimate: Estimate
    stages: dict[str, float]

    @classmethod
    def of(
        cls, method: Method, lengths: tuple[int, int | None], room: MemoryBudget, run: RunContext
    ) -> "_Training":
        estimate = Estimate(method.config, *method.skeletons, *lengths, room.process)
        savers = estimate.savers_to_fit(room.size, run.given_keys)
        parts = estimate.parts(estimate.chosen.under(savers))
        models = sum(parts.get(one, 0) for one in ("weights", "teacher", "the process"))
        setup, stages = _placed_for_training(method, room), {"training": sum(parts.values())}
        # Holding the blocks gains too little to be worth a higher peak than training's.
        ways = [(False, True, stages["training"]), (False, False, room.size), (True, False, room.size)]
        for spills, holds, most in ways if setup.calibration_tokens else ():
            placement = replace(setup.placement, spills_activations=spills, holds_blocks=holds)
            setup = replace(setup, placement=placement)
            stages["calibrating"] = models + max(_calibration_stages(setup).values())
            if stages["calibrating"] <= min(most, room.size):
                break
        if setup.calibration_tokens and not setup.sharding:
            stages["measuring"] = models + _measuring(setup)
        return cls(replace(method, setup=setup).under(savers), savers, estimate, stages)

    @property
    def needed(self) -> float:
        return max(self.stages.values())


def fit_training(asked: Method, row_length: int, sample_length: int | None, run: RunContext) -> Method:
    """It takes a lighter method, whose result is another, only where the run would else be refused."""
    room, log, lengths = MemoryBudget.of(asked.config, run), run.log, (row_length, sample_length)
    chosen = first = _Training.of(asked, lengths, room, run)
    advice = first.estimate.advice(first.estimate.chosen.under(first.savers), room.size)
    lightest = ""
    for settings in asked.lighter() if first.needed > room.limit else ():
        other, keys = _Training.of(asked.under(settings), lengths, room, run), as_overrides(settings)
        if other.needed <= room.size and not settings.keys() & run.given_keys:
            chosen, lost = other, "train every weight" if LEARN in settings else "consult the teacher itself"
            log.note(f"To fit, the run takes {keys}. With {_gb(first.needed)} it would {lost}.")
            break
        lightest = f" With {keys} it needs about {_gb(other.needed)}."
    estimate, stage = chosen.estimate, max(chosen.stages, key=chosen.stages.__getitem__)
    parts = estimate.parts(estimate.chosen.under(chosen.savers))
    listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)
    detail = f", while {stage}; a step takes {chosen.stages['training'] / 1e9:.1f}" * (stage != "training")
    log.decide("memory", room.describe(chosen.needed) + detail + (listed and f" ({listed})"))
    if chosen.savers:
        keys, without = as_overrides(chosen.savers), _gb(estimate.total(estimate.chosen))
        log.note(f"To fit, the run takes {keys}. With {without} it would do without, and be quicker.")
    quantize = " hwqat run quantize calibrates without training, a block at a time." * bool(asked.setup.quant)
    room.refuse_unless_it_holds(chosen.needed, advice + lightest + quantize, run)
    return chosen.method


def _placed_for_training(method: Method, room: MemoryBudget) -> ModelSetup:
    """With a place for the float models, which are run before the trained one is built."""
    setup, context = method.setup, method.setup.context
    sources = filter(None, (setup.source, method.objective.teacher))
    size = max(one.structure.parameters * frozen_dtype(one, context).itemsize for one in sources)
    is_host, fits = context.device == HOST, size <= room.size / 2
    visits = (method.is_light or setup.sharding is not None) if is_host else method.is_light and not fits
    cache = room.size / 3 if method.is_light else float("inf")
    return replace(setup, placement=Placement(visits, whole_on_each_rank=fits, cache_bytes=cache))


def disk_needed(setup: ModelSetup, has_runtime: bool) -> float:
    """At least what calibration and the result take at once. Checkpoints are not counted."""
    if setup.quant is None:
        return 0
    structure, assignment = setup.source.structure, setup.quant.assignment
    result = store_of(setup.source, assignment).size(assignment)
    in_blocks = sum(structure.shapes[key].numel() for key in structure.keys if structure.is_in_block(key))
    blocks = result if setup.fixes_codes else in_blocks * setup.dtype.itemsize
    return result * (1 + has_runtime) + blocks * (setup.calibration_tokens > 0)


def _quantizing_stages(setup: ModelSetup, measures: bool) -> dict[str, float]:
    assert setup.quant is not None
    stages = _calibration_stages(setup) if setup.calibration_tokens else {}
    sizes, has_tables = (
        BlockSizes.of(setup.source.structure),
        bool(setup.quant.assignment.of_role("embedding")),
    )
    # A runtime's file is judged beside a model whose head is expanded to fp32, from two copies of its codes.
    on_host = max(4 * 4 * sizes.matrix, (4 + 2) * sizes.vocabulary * sizes.width * has_tables)
    stages["saving"] = on_host * (setup.context.device == HOST)
    return stages | ({"measuring": _measuring(setup)} if measures else {})


def _calibration_stages(setup: ModelSetup) -> dict[str, float]:
    sizes, itemsize = BlockSizes.of(setup.source.structure), setup.context.dtype.itemsize
    is_host, spills = setup.context.device == HOST, setup.placement.spills_activations
    stages = calibration_stages(sizes, setup.calibration_tokens, itemsize, spills, is_host)
    stages["weighing the tokens"] += sizes.vocabulary * sizes.width * itemsize * (not is_host)
    if setup.placement.holds_blocks:
        depth = len(setup.source.structure.blocks)
        stages["weighing the tokens"] += held_blocks(sizes, depth, setup.calibration_tokens)
    return stages


def _measuring(setup: ModelSetup) -> float:
    assert setup.quant is not None
    structure, context = setup.source.structure, setup.context
    sizes, itemsize = BlockSizes.of(structure), frozen_dtype(setup.source, context).itemsize
    table = sizes.vocabulary * sizes.width
    needed = 4 * (6 * sizes.logits + TOKENS_AT_ONCE * sizes.outputs) + itemsize * sizes.parameters
    if setup.quant.assignment.of_role("embedding"):  # a packed head is expanded
        needed += (context.dtype.itemsize + 2) * table
    if context.device != HOST:  # beside the model is the float model's head
        in_blocks = sum(structure.shapes[key].numel() for key in structure.keys if structure.is_in_block(key))
        needed += itemsize * (table + structure.parameters - in_blocks * setup.placement.visits)
    return needed


def _held_on_host(setup: ModelSetup) -> int:
    """Weights that are merged or expanded, in the float model and in the one that is calibrated."""
    source = setup.source
    return (
        2 * source.structure.parameters * source.dtype.itemsize if source.adapter or source.assignment else 0
    )


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
