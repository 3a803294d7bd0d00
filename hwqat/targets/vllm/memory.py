"""An estimate of what vLLM needs on one GPU beside the weights, with its default settings."""

from hwqat.models.spec import ModelSpec
from hwqat.targets.serving import ServingBytes, ServingShape, rounded_up

UTILIZATION = 0.92  # the share of the memory that it takes
# The tokens of a step and its sequences, by the least memory for which `vllm serve` has them.
STEPS = {160 << 30: (16384, 1024), 70 << 30: (8192, 1024), 0: (2048, 256)}
PAGE = 16  # tokens
LOGIT_COPIES = 6  # that sampling holds at once, in fp32 or as indexes. It is an allowance, like the next
GRAPHS_AND_LIBRARIES = 1 << 30


def serving_bytes(spec: ModelSpec, context: int, total: int, fp8_cache: bool) -> ServingBytes:
    """Return the cache's bytes, and all else that vLLM needs or leaves unused of `total` bytes."""
    shape = ServingShape.of(spec)
    tokens, sequences = next(step for least, step in STEPS.items() if total >= least)
    cache = shape.cache_bytes(
        rounded_up(context, PAGE), shape.window + tokens, itemsize=1 if fp8_cache else 2
    )
    step = 2 * tokens * (shape.wide + shape.narrow) + 4 * LOGIT_COPIES * sequences * spec.vocabulary
    return ServingBytes(cache, step + GRAPHS_AND_LIBRARIES + round((1 - UTILIZATION) * total))
