"""What makes a run the same run, and so what `--resume` may and may not change."""

from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from hwqat.config.schema import MakingConfig
from hwqat.config.text import leaves
from hwqat.errors import UserError
from hwqat.output.report import Record

# Inputs go by their content, so they may move. The rest leaves the arithmetic alone.
FREE = (
    *("model", "teacher", "data.train", "data.eval", "output_dir", "trust_remote_code", "loggers"),
    *("profiler", "train.save_every", "train.keep_last", "train.eval_every", "train.activation_*"),
    *("optimizer.in_backward", "optimizer.cpu_offload", "sharding.cpu_offload", "report_samples"),
    *("quant.keep_codes", "base", "revision", "max_memory", "tasks", "include_path", "limit", "chat"),
)
LENGTH = "train.steps", "train.epochs"
BATCH = "train.batch_size", "train.grad_accum"
ROUNDING = "compile", "optimizer.fused", "quant.kernels", "sharding.replicas", *BATCH
ROUNDING_PAIRS = {"dtype": {"fp32", "int16"}, "quant.backward": {"auto", "exact"}}


class Identity(Record):
    recipe: str
    backend: str
    ranks: int
    rows_per_step: int
    steps: int
    settings: dict[str, Any]
    """The config, with `dtype` as it was settled."""
    inputs: dict[str, int]
    """Checksums of the models and the tokenized data, by the key that names each."""

    def changed_settings(self, config: MakingConfig) -> dict[str, tuple[Any, Any]]:
        """Return each key that differs in `config`, with the value then and now."""
        try:  # gives keys from later releases their defaults
            then = dict(leaves(type(config).model_validate(self.settings).model_dump(mode="json")))
        except ValidationError as error:
            raise UserError(f"The checkpoint has settings that this hwqat does not know: {error}") from None
        now = dict(leaves(config.model_dump(mode="json")))
        return {
            key: (then.get(key), now.get(key))
            for key in then | now
            if then.get(key) != now.get(key) and not any(fnmatchcase(f"{key}.", f"{one}.*") for one in FREE)
        }

    def conflicts(self, now: "Identity", changed: dict[str, tuple[Any, Any]]) -> list[str]:
        """Return the reasons why `now` would not continue this run."""

        def named(keys: Any) -> list[str]:
            return [
                f"{key} was {changed[key][0]} and is now {changed[key][1]}" for key in keys if key in changed
            ]

        found = named(key for key in changed if key not in LENGTH and not only_rounds(key, changed[key]))
        if now.rows_per_step != self.rows_per_step:
            rows = f"a step would have {now.rows_per_step} rows in place of {self.rows_per_step}"
            found.append(f"{', '.join(named(BATCH))}, so {rows}")
        elif now.steps < self.steps and named(LENGTH):
            found.append(f"{', '.join(named(LENGTH))}, but a run can only grow longer")
        # Settings such as data.max_seq_len change the tokens too, and are then the better name.
        moved = [key for key in self.inputs if now.inputs.get(key) != self.inputs[key]]
        return found or [f"{key} does not hold what it held" for key in moved]

    def consequences(self, now: "Identity", changed: dict[str, tuple[Any, Any]]) -> list[str]:
        """Return notes on how the changes that are allowed will show."""
        lines, optimizer = [], self.settings["optimizer"]
        if now.steps != self.steps and optimizer["schedule"] != "constant":
            lines.append(
                f"The run grows from {self.steps:,} steps; from here the rate follows the longer one."
            )
        moved = {"number of ranks": now.ranks != self.ranks, "backend": now.backend != self.backend}
        if causes := [key for key in changed if only_rounds(key, changed[key])] + [
            key for key in moved if moved[key]
        ]:
            lines.append(
                f"With another {', '.join(causes)}, each step has the same {now.rows_per_step} rows, "
                "but rounding and dropout may differ from the unbroken run's."
            )
        if "-" in optimizer["name"] and (now.ranks != self.ranks or "sharding.replicas" in changed):
            lines.append(f"The {optimizer['name']} state is quantized again, to fit the new shards.")
        return lines


def only_rounds(key: str, values: tuple[Any, Any]) -> bool:
    """Return whether a change between those values only changes how a step's arithmetic rounds."""
    return key in ROUNDING or set(values) == ROUNDING_PAIRS.get(key)
