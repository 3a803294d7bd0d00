"""The bytes that the weight files may take, from whichever key sets them."""

from dataclasses import dataclass
from math import ceil

from hwqat.config.schema import Quantization
from hwqat.errors import UserError
from hwqat.targets.serving import ServingBytes
from hwqat.targets.target import Target

SERVE_CONTEXT = 8192


@dataclass(frozen=True)
class Serving:
    """How `quant.serve_memory` is shared out."""

    memory: int
    context: int
    beside: ServingBytes

    @classmethod
    def of(cls, config: Quantization, target: Target) -> "Serving | None":
        if not config.serve_memory:
            return None
        most = target.context
        context = config.serve_context or min(SERVE_CONTEXT, most or SERVE_CONTEXT)
        if most and context > most:
            raise UserError(f"quant.serve_context={context} is more than the model's {most:,} tokens.")
        return cls(config.serve_memory, context, target.serving_bytes(config, context))

    @property
    def left(self) -> int:
        return self.memory - self.beside.cache - self.beside.buffers

    def as_sum(self, weights: int) -> str:
        parts = {"weights": weights, f"cache for {self.context:,} tokens": self.beside.cache}
        parts["buffers"] = self.beside.buffers
        terms = " + ".join(f"{name} {size / 1e6:,.1f} MB" for name, size in parts.items())
        return f"{terms} = {sum(parts.values()) / 1e6:,.1f} MB"


def byte_limit(config: Quantization, serving: Serving | None, parameters: int, least: int) -> int:
    """Return the limit, or refuse one below the `least` bytes that the model can take."""
    size, bits = config.size, config.bits
    if isinstance(size, list) or isinstance(bits, list):
        raise UserError(f"This recipe makes one model, so {config.budget_key} takes one value.")
    if (limit := serving.left if serving else int(size or (bits or 0) * parameters / 8)) >= least:
        return limit
    if serving:
        raise UserError(
            f"quant.serve_memory={serving.memory / 1e6:g}MB cannot be met. The smallest model needs "
            f"{serving.as_sum(least)}. Raise it, lower quant.serve_context, or choose a smaller model."
        )
    asked = f"quant.size={limit / 1e6:g}MB" if size else f"quant.bits={bits:g}"
    size_key = f"quant.size={ceil(least / 1e4) / 100:.2f}MB"
    bits_key = f"quant.bits={ceil(800 * least / parameters) / 100:g}"
    raise UserError(f"{asked} cannot be met. The smallest that can is {size_key}, or {bits_key}.")
