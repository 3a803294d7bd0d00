"""Choosing how a run holds its models, so that it fits both the device and the host."""

from dataclasses import dataclass, replace
from math import inf

from hwqat.config.schema import MakingConfig
from hwqat.inference.model import frozen_dtype
from hwqat.kernels.device import HOST
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.planning.context import RunContext
from hwqat.planning.methods import LEARN, Method
from hwqat.planning.room import Room, gigabytes
from hwqat.planning.stage_memory import graph_bytes, held_bytes, host_bytes, loading_bytes, stage_bytes
from hwqat.planning.step_memory import Estimate, Settings, as_overrides

KEPT_SHARE = 0.7  # of the peak. The rest is for tensors that fit into none of the gaps


def _placed(
    setup: ModelSetup, room: Room, measures: bool, step: float = 0
) -> tuple[ModelSetup, dict[str, float]]:
    """Return the setup with the quickest memory plan that fits, and the peak of each stage under that.

    `step` is the peak of a training step. Keeping a graph, and on a CPU the whole float model, gain too
    little to be worth a peak that the run would not have anyway. They are worth it only beside training, with
    plenty to spare and no layer packed to save memory.
    """
    context, is_host = setup.context, setup.context.device == HOST
    whole, streamed = (replace(context.memory, streams_blocks=streams) for streams in (False, True))
    anyway = step or room.process + max(stage_bytes(setup, streamed, measures).values(), default=0)
    cheap = min(room.size, max(anyway, room.size / 4 if step and not setup.packs_base else 0))
    usual = streamed if is_host and setup.sharding else whole
    with_graphs = (usual, streamed) if is_host else (usual,)
    options = [(replace(one, graph_bytes=graph_bytes(setup)), cheap) for one in with_graphs]
    options.append((usual, cheap if is_host else room.size))
    for memory in (streamed,) if is_host else (whole,) if setup.sharding else (whole, streamed):
        options += [(memory, room.size), (replace(memory, spills_activations=True), room.size)]
    for memory, most in options:
        peaks = {name: room.process + size for name, size in stage_bytes(setup, memory, measures).items()}
        if max(peaks.values(), default=0) <= most:
            break
    # On a CPU the KV cache is in a file, and shares the room with the weights' pages.
    cache = room.size / 2 if is_host else (room.size - peaks.get("measuring", 0)) * 0.8
    size = setup.source.structure.parameters * frozen_dtype(setup.source, context).itemsize
    peak = max([step, *peaks.values()])
    kept = int(KEPT_SHARE * peak) if is_host and peak <= room.size / 4 and not setup.sharding else 0
    memory = replace(memory, kv_cache_bytes=cache, whole_on_each_rank=size <= room.size / 2, kept_bytes=kept)
    return replace(setup, context=replace(context, memory=memory)), peaks


def fit_quantizing(config: MakingConfig, setup: ModelSetup, measures: bool, run: RunContext) -> ModelSetup:
    """Return the setup with a memory plan that fits, or refuse the run."""
    room, host = Room.on_device(config, run), Room.on_host(run)
    quickest = max(_placed(setup, replace(room, size=inf), measures)[1].values())
    setup, peaks = _placed(setup, room, measures)
    stage, memory = max(peaks, key=peaks.__getitem__), setup.context.memory
    run.log.decide("memory", f"{room.describe(peaks[stage])}, while {stage}")
    savers = {
        "Activations wait on disk.": memory.spills_activations and setup.calibration_tokens,
        "Only the block that is computing is on the device.": memory.streams_blocks
        and setup.context.device != HOST,
    }
    if (taken := " ".join(line for line in savers if savers[line])) and peaks[stage] <= room.size:
        run.log.note(f"{taken} With {gigabytes(quickest)} the run would be quicker, for the same method.")
    less = "" if stage in ("saving", "measuring") else "quant.init=rtn needs less."
    room.refuse_unless_it_holds(peaks[stage], f"The peak comes while {stage}. {less}", run)
    _check_host(host, host_bytes(setup), "", run)
    return setup


def _check_host(host: Room, stages: dict[str, float], advice: str, run: RunContext) -> None:
    if host.size < inf:
        needed = host.process + stages[stage := max(stages, key=stages.__getitem__)]
        run.log.decide("host memory", f"{host.describe(needed)}, while {stage}")
        host.refuse_unless_it_holds(needed, f"The peak comes while {stage}. {advice}", run)


@dataclass(frozen=True)
class _Training:
    """A method with the savers that it needs, of those that leave the result alone and that no user set."""

    method: Method
    savers: Settings
    estimate: Estimate
    stages: dict[str, float]
    host_stages: dict[str, float]

    @classmethod
    def of(
        cls, method: Method, lengths: tuple[int, int | None], room: Room, host: Room, run: RunContext
    ) -> "_Training":
        estimate = Estimate(method.config, *method.skeletons, *lengths, room.process, host.left)
        savers = estimate.savers_to_fit(room.size, run.given_keys)
        step = estimate.total(choices := estimate.chosen.under(savers))
        setup, peaks = _placed(method.setup, room, True, step)
        if "saving" in peaks:  # the trained model and its optimizer are still there, and the source is not
            kept = sum(estimate.parts(choices)[name] for name in ("weights", "optimizer"))
            peaks["saving"] += kept - held_bytes(setup) * setup.context.backend.shares_host_memory
        loading = max(held_bytes(one) + loading_bytes(one) for one in (setup, method.frozen) if one)
        on_host = host_bytes(setup) | {"loading": loading, "training": estimate.on_host(choices)}
        return cls(method.under(savers, setup), savers, estimate, {"training": step} | peaks, on_host)

    @property
    def needed(self) -> float:
        return max(self.stages.values())

    def fits(self, on_device: float, on_host: float) -> bool:
        return self.needed <= on_device and max(self.host_stages.values()) <= on_host


def fit_training(asked: Method, row_length: int, sample_length: int | None, run: RunContext) -> Method:
    """Return the method with savers that make it fit, or if none do, a lighter one whose result differs."""
    room, host = Room.on_device(asked.config, run), Room.on_host(run)
    log, lengths = run.log, (row_length, sample_length)
    chosen = first = _Training.of(asked, lengths, room, host, run)
    advice = first.estimate.advice(first.estimate.chosen.under(first.savers), room.size)
    if offloaded := first.estimate.host_bytes_to_fit(room.size, run.given_keys):
        line = f"Offloading would take about {gigabytes(host.process + offloaded)} on the host, and {host}."
        log.note(line)
        advice += f" {line}"
    lightest = ""
    for settings in () if first.fits(room.limit, host.limit - host.process) else asked.lighter():
        other, keys = _Training.of(asked.under(settings), lengths, room, host, run), as_overrides(settings)
        if other.fits(room.size, host.left) and not settings.keys() & run.given_keys:
            chosen, lost = other, "train every weight" if LEARN in settings else "consult the teacher itself"
            more = gigabytes(first.needed) if first.needed > room.limit else "more memory on the host"
            log.note(f"To fit, the run takes {keys}. With {more} it would {lost}.")
            break
        lightest = f" With {keys} it needs about {gigabytes(other.needed)}."
    estimate, stage = chosen.estimate, max(chosen.stages, key=chosen.stages.__getitem__)
    parts = estimate.parts(estimate.chosen.under(chosen.savers))
    listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)
    detail = f", while {stage}; a step takes {chosen.stages['training'] / 1e9:.1f}"
    log.decide(
        "memory",
        room.describe(chosen.needed) + ("" if stage == "training" else detail) + (listed and f" ({listed})"),
    )
    if chosen.savers:
        keys, without = as_overrides(chosen.savers), gigabytes(estimate.total(estimate.chosen))
        log.note(f"To fit, the run takes {keys}. With {without} it would do without, and be quicker.")
    quantize = (
        " hwqat run quantize calibrates without training, a block at a time." if asked.setup.quant else ""
    )
    room.refuse_unless_it_holds(chosen.needed, advice + lightest + quantize, run)
    less = "Offload less, or use LoRA or optimizer.name=adamw-8bit." if chosen.host_stages["training"] else ""
    _check_host(host, chosen.host_stages, less, run)
    return chosen.method
