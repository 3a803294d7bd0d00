"""The settings of a training run that the plan chooses, because the user left them open."""

from math import ceil

from hwqat.config.loading import with_values
from hwqat.config.schema import SELF, TrainData, TrainedQuantization, TrainingConfig
from hwqat.data.splits import SELF_ROWS, source_names
from hwqat.data.tokenizing import BLOCK_LENGTH
from hwqat.distributed import world
from hwqat.grids.schemes import grid_of
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.planning.context import RunContext
from hwqat.planning.methods import LEARN, TOP_K, has_learnable_scales, obstacle_to_fixed_codes
from hwqat.planning.resume import EarlierRun

MOST_SELF_ROWS = 65_536
RATES = {"gains": 3e-4, "units": 7e-4}
# A few rows have ten times the usual gradient. So low a limit gives every step's gradient the same norm.
UNITS_SETTINGS = {"train.clip_grad_norm": 0.1, "optimizer.betas": (0.8, 0.95)}


def with_defaults(
    config: TrainingConfig,
    setup: ModelSetup,
    run: RunContext,
    earlier: EarlierRun | None,
    rate: float,
    steps: int | None,
    distills: bool,
) -> TrainingConfig:
    """Return the config with the open settings filled in, given the recipe's `rate` and short run's `steps`.

    A resumed run takes what it began with, since another release or length would choose otherwise.
    """
    data, train, sources = config.data, config.train, source_names(config.data.train)
    has_length = train.steps or data.self_rows or run.given_keys & {"train.epochs", "train.steps_per_epoch"}
    is_below_4_bits = bool(setup.quant and setup.quant.assignment.is_below_4_bits)
    chosen: dict[str, object] = {}
    if not has_length and sources == [SELF]:
        chosen["train.steps"] = steps if setup.calibration_tokens else None
        if chosen["train.steps"] and is_below_4_bits:
            rows = train.batch_size * train.grad_accum * world.size()
            chosen["train.steps"] = ceil(calibration_rows(setup, data) / rows)  # which takes about as long
    if isinstance(config.quant, TrainedQuantization) and config.quant.learn == "auto":
        is_open = config.optimizer.lr is None and not (
            train.targets or obstacle_to_fixed_codes(config, setup)
        )
        is_short = is_open and chosen.get("train.steps")
        # A short run flips codes at a loss, and so does any run on a codebook of vectors.
        if is_below_4_bits and (is_short or (is_open and distills and _may_have_vectors(config, setup))):
            chosen[LEARN] = "units"
        else:
            chosen[LEARN] = ("gains" if has_learnable_scales(setup) else "scales") if is_short else "weights"
    learn = (
        earlier.value(LEARN) if earlier and LEARN in chosen else chosen.get(LEARN, config.trained_quant.learn)
    )
    if config.optimizer.lr is None:
        chosen["optimizer.lr"] = RATES.get(str(learn), rate)
    if learn == "units":
        open_keys = UNITS_SETTINGS.keys() - run.given_keys if "adam" in config.optimizer.name else set()
        chosen |= {key: UNITS_SETTINGS[key] for key in open_keys if not config.optimizer.in_backward}
    if data.self_rows is None and SELF in sources:
        chosen["data.self_rows"] = None if earlier else _self_rows(with_values(config, chosen), setup, run)
    if earlier and TOP_K not in run.given_keys and "teacher_top_k" in earlier.identity.settings["train"]:
        chosen[TOP_K] = None  # the plan may have set it, to fit the memory that it found then
    return with_values(config, {key: earlier.value(key) for key in chosen} if earlier else chosen)


def _may_have_vectors(config: TrainingConfig, setup: ModelSetup) -> bool:
    assert setup.quant is not None
    assignment = setup.quant.assignment
    may_choose = config.trained_quant.budget_key and config.target == "llama.cpp"
    return bool(may_choose) or grid_of(assignment.main).has_vectors


def calibration_rows(setup: ModelSetup, data: TrainData) -> int:
    """Return how many rows of `self` text hold the tokens that calibration reads."""
    length = data.max_seq_len or min(BLOCK_LENGTH, setup.source.context_length or BLOCK_LENGTH)
    return ceil(setup.calibration_tokens / length)


def _self_rows(config: TrainingConfig, setup: ModelSetup, run: RunContext) -> int:
    """Return as many as training reads, and if calibration shares them with files, as many as that reads."""
    train = config.train
    rows = train.steps * train.batch_size * train.grad_accum * world.size() if train.steps else SELF_ROWS
    if rows > MOST_SELF_ROWS:
        run.log.note(f"The model writes {MOST_SELF_ROWS:,} rows, which repeat. data.self_rows asks for more.")
    is_shared = source_names(config.data.train) != [SELF]
    return max(min(rows, MOST_SELF_ROWS), calibration_rows(setup, config.data) if is_shared else 1)
