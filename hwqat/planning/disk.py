"""All that a run writes, and refusing a run that the disk cannot hold."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from hwqat.calibration.measuring_sensitivity import TOKENS_A_ROUND
from hwqat.distributed import collectives, world
from hwqat.errors import RunError
from hwqat.inference.model import frozen_dtype
from hwqat.inference.sampling import MAX_ROWS_AT_ONCE
from hwqat.kernels.device import HOST
from hwqat.output.model_folder import STAGES, ModelOutput
from hwqat.pipeline.run import RunPlan
from hwqat.plan_log import PlanLog
from hwqat.planning.duration import calibration_tokens
from hwqat.planning.room import gigabytes
from hwqat.planning.stage_memory import BlockSizes
from hwqat.planning.step_memory import state_bytes
from hwqat.targets.registry import RUNTIMES, find_target
from hwqat.targets.safetensors_files import FILE_BYTES
from hwqat.targets.saving import store_of
from hwqat.train.checkpoints import SECONDS_BETWEEN_SAVES
from hwqat.train.stored_teacher import bytes_a_token

CHECKPOINTS = "checkpoints"
BYTES_A_TOKEN = 130  # of the vocabulary, in a tokenizer's files
BYTES_A_TENSOR = 2200  # of headers, in a checkpoint
BYTES_A_STEP = 300  # of metrics
SMALL_FILES = 50_000  # the configs, manifests and reports that go with each model
SLOWER, LEAST_SECONDS_A_STEP = 2.5, 0.05  # training may take so many times its estimate


@dataclass(frozen=True)
class DiskPlan:
    output: ModelOutput
    parts: dict[str, float]
    """The bytes when the folder is at its fullest, by what holds them."""
    is_resumed: bool

    @classmethod
    def of(cls, plan: RunPlan, output: ModelOutput, training_seconds: float) -> "DiskPlan":
        source, quant, training = plan.setup.source, plan.setup.quant, plan.training
        assignment = quant.assignment if quant else None
        beside = BYTES_A_TOKEN * source.vocabulary + SMALL_FILES
        weights = plan.budget.bytes if plan.budget else store_of(source, assignment).size(assignment)
        result = model = weights + source.extra_bytes + beside
        if runtime := RUNTIMES.get(plan.config.target):
            own = weights if plan.budget else find_target(runtime.format)(source, None).size(assignment)
            result += own + beside
        one = checkpoints = stored = 0.0
        if training:
            one, trained = _checkpoint_bytes(plan)
            result += BYTES_A_STEP * training.steps + (trained + beside) * plan.setup.saves_adapter
            checkpoints = one * _checkpoint_count(plan, output, training_seconds)
            if count := training.config.train.teacher_top_k:
                stored = bytes_a_token(count) * min(training.tokens(plan.data), plan.data.train_tokens)
        # Each tensor waits in a file until its model's file is written, and again while it is measured.
        saving = stored + (weights if quant else min(weights, FILE_BYTES)) + _head_bytes(plan)
        # Beside a checkpoint, a model that is shipped in place of the trained one is a copy of its stage.
        copy = model * bool(checkpoints and plan.imitates)
        # Calibration's stages go at the first checkpoint, and what comes after that takes their room.
        later = checkpoints - one + copy + result - model + min(one, saving) if checkpoints else 0
        stages = model * (len(plan.stages) - 1) + copy + _float_bytes(plan)
        calibration = _calibration_bytes(plan)
        stages += max(0, calibration - later)
        passing = max(_early_bytes(plan) + min(later, calibration) - checkpoints - result, saving)
        parts = {"result": result, "stages": stages, CHECKPOINTS: checkpoints, "temporary files": passing}
        return cls(output, {name: size for name, size in parts.items() if size}, bool(plan.resumed))

    @classmethod
    def of_sizes(cls, sizes: Sequence[Mapping[str, float]], output: ModelOutput) -> "DiskPlan":
        """Return the plan for runs that follow one another. Only one with a checkpoint keeps its stages."""
        parts: dict[str, float] = {}
        for name in dict.fromkeys(name for one in sizes for name in one):
            stays = name in ("result", CHECKPOINTS) or (name == "stages" and CHECKPOINTS in sizes[0])
            own = [one.get(name, 0) for one in sizes]
            parts[name] = sum(own) if stays else max(own)
        return cls(output, parts, False)

    def settle(self, log: PlanLog, is_dry: bool) -> None:
        """Write it in the plan, and refuse a run that the disk cannot hold. A dry run gets a note."""
        log.decide("disk", str(self))
        if not is_dry:
            self.check()
        elif shortage := self.shortage():
            log.note(shortage)

    def __str__(self) -> str:
        listed = ", ".join(f"{name} {gigabytes(size)}" for name, size in self.parts.items())
        return f"about {gigabytes(sum(self.parts.values()))} at most ({listed})"

    def shortage(self) -> str | None:
        """Return why the disk cannot hold the run, if it cannot. Every rank gets the lead's answer."""
        return collectives.on_lead(self._shortage)

    def check(self) -> None:
        if cause := self.shortage():
            raise RunError(cause)

    def _shortage(self) -> str | None:
        root, needed, folders = self.output.root, Counter[int](), dict[int, Path]()
        reused = {"stages": STAGES} | ({CHECKPOINTS: CHECKPOINTS} if self.is_resumed else {})
        for name, size in self.parts.items():
            place = (root / CHECKPOINTS if name == CHECKPOINTS else root).absolute()  # which may be a link
            folder = next(path for path in (place, *place.parents) if path.exists())
            folders.setdefault(disk := folder.stat().st_dev, folder)
            there = self.output.ledger.files(reused[name]) if name in reused else []
            needed[disk] += ceil(max(0, size - sum((root / file).stat().st_size for file in there)))
        for disk, size in needed.items():
            if (free := shutil.disk_usage(folders[disk]).free) < size:
                fewer = ", or set train.save_every=0 to do without checkpoints" * (CHECKPOINTS in self.parts)
                return (
                    f"The disk is too full: the run takes at least {size / 1e6:,.1f} MB more, and "
                    f"{folders[disk]} has {free / 1e6:,.1f} MB left. It writes {self}.\n"
                    f"Free some space, choose another output_dir{fewer}."
                )
        return None


def _checkpoint_bytes(plan: RunPlan) -> tuple[float, int]:
    """Return the bytes of one checkpoint, and of the trained parameters in it."""
    assert plan.training is not None
    model, optimizer = plan.setup.skeleton().module, plan.training.config.optimizer
    trained = [one for one in model.parameters() if one.requires_grad]
    stored = list(model.parameters()) if plan.setup.quant else trained
    headers = BYTES_A_TENSOR * (len(stored) + 4 * len(trained)) * world.size()
    size = sum(one.nbytes for one in stored) + state_bytes(model, optimizer.name, optimizer.momentum)
    return size + headers + SMALL_FILES, sum(one.nbytes for one in trained)


def _checkpoint_count(plan: RunPlan, output: ModelOutput, seconds: float) -> int:
    """Return how many there are at once. A new one is whole before the oldest goes."""
    assert plan.training is not None
    train, steps, done = plan.training.config.train, plan.training.steps, plan.training.done.step
    if train.save_every is None:
        seconds = max(SLOWER * seconds / steps, LEAST_SECONDS_A_STEP) * (steps - done)
        new = ceil(seconds / SECONDS_BETWEEN_SAVES)
    else:
        new = train.save_every and ceil(steps / train.save_every) - done // train.save_every
    return min(train.keep_last + 1, min(new, steps - done) + (len(output.checkpoint_steps()) if done else 0))


def _float_bytes(plan: RunPlan) -> float:
    """Return the bytes of the float model's text and predictions."""
    data, width = plan.data, BlockSizes.of(plan.setup.source.structure).width
    scored = data.held_out.tokens + data.validation.tokens + data.self_eval_rows * data.self_length
    scored += data.self_validation_rows * data.self_validation_length
    text = 7 * sum(rows * length for rows, length in data.to_write)
    return text + 4 * scored * width + _head_bytes(plan) * bool(scored)


def _calibration_bytes(plan: RunPlan) -> float:
    """Return the bytes of the sensitivities, the calibrated weights and the last block's outputs."""
    setup, sizes, tokens = plan.setup, BlockSizes.of(plan.setup.source.structure), calibration_tokens(plan)
    if not (setup.quant and tokens):
        return 0
    blocks, embedded = len(setup.source.structure.blocks), setup.quant.assignment.of_role("embedding")
    weights = sizes.in_blocks + sizes.vocabulary * sizes.width * (len(embedded) + bool(embedded))
    groups = (scheme.group_size or sizes.width for scheme in setup.quant.assignment.schemes.values())
    each = setup.calibrated_dtype.itemsize + 3 * 4 / min(groups)  # a group has a step, a scale and a zero
    # The float and the quantized outputs are stored before those of the block before are removed.
    measured = 4 * tokens * (2 * 2 * sizes.width + 8 * blocks) + 2 * 4 * sizes.width**2
    return weights * each + measured + blocks * SMALL_FILES // 10


def _early_bytes(plan: RunPlan) -> float:
    """Return the most that waits in nameless files while text is written and blocks are calibrated."""
    setup, sizes, tokens = plan.setup, BlockSizes.of(plan.setup.source.structure), calibration_tokens(plan)
    memory, blocks = setup.context.memory, len(setup.source.structure.blocks)
    parts = *plan.data.to_write, (plan.data.answer_rows, plan.data.answer_length)
    written = max(min(rows, MAX_ROWS_AT_ONCE) * length for rows, length in parts)
    most = min(memory.kv_cache_bytes, max(4 * setup.source.structure.parameters, 1e9))
    cache = min(most, 2 * 4 * blocks * sizes.width * written) * (setup.context.device == HOST)
    states = 4 * min(tokens, TOKENS_A_ROUND) * (blocks + 1) * sizes.width
    waiting = 4 * tokens * (8 * sizes.width + sizes.inputs + sizes.widest) * memory.spills_activations
    return (max(cache, states, waiting) + _head_bytes(plan)) * world.size()


def _head_bytes(plan: RunPlan) -> int:
    source, sizes = plan.setup.source, BlockSizes.of(plan.setup.source.structure)
    return sizes.vocabulary * sizes.width * frozen_dtype(source, plan.setup.context).itemsize
