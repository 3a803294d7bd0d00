"""The settings of a training run that the plan chooses, because the user left them open."""

from math import ceil

from hwqat.config.loading import with_values
from hwqat.config.schema import SELF, TrainData, TrainedQuantization, TrainingConfig
from hwqat.data.splits import SELF_ROWS, source_names
from hwqat.data.tokenizing import BLOCK_LENGTH
from hwqat.distributed import world
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.planning.context import RunContext
from hwqat.planning.methods import LEARN, TOP_K, has_learnable_scales, obstacle_to_fixed_codes
from hwqat.planning.resume import EarlierRun

MOST_SELF_ROWS = 65_536
GAINS_RATE = 3e-4


def with_defaults(
    config: TrainingConfig,
    setup: ModelSetup,
    run: RunContext,
    earlier: EarlierRun | None,
    rate: float,
    steps: int | None,
) -> TrainingConfig:
    """Return the config with the open settings filled in, given the recipe's `rate` and short run's `steps`.

    A resumed run takes what it began with, since another release or length would choose otherwise.
    """
    data, train, sources = config.data, config.train, source_names(config.data.train)
    has_length = train.steps or data.self_rows or run.given_keys & {"train.epochs", "train.steps_per_epoch"}
    chosen: dict[str, object] = {}
    if not has_length and sources == [SELF]:
        chosen["train.steps"] = steps if setup.calibration_tokens else None
    if isinstance(config.quant, TrainedQuantization) and config.quant.learn == "auto":
        # A few steps flip codes at a loss, but they can still learn a gain for each row.
        is_default = chosen.get("train.steps") and config.optimizer.lr is None and not train.targets
        fixed = "gains" if has_learnable_scales(setup) else "scales"
        chosen[LEARN] = fixed if is_default and not obstacle_to_fixed_codes(config, setup) else "weights"
    if config.optimizer.lr is None:
        chosen["optimizer.lr"] = (
            GAINS_RATE if chosen.get(LEARN, config.trained_quant.learn) == "gains" else rate
        )
    if data.self_rows is None and SELF in sources:
        chosen["data.self_rows"] = None if earlier else _self_rows(with_values(config, chosen), setup, run)
    if earlier and TOP_K not in run.given_keys and "teacher_top_k" in earlier.identity.settings["train"]:
        chosen[TOP_K] = None  # the plan may have set it, to fit the memory that it found then
    return with_values(config, {key: earlier.value(key) for key in chosen} if earlier else chosen)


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
