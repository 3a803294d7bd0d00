"""An estimate of what mlx-lm needs for one sequence beside the weights, with its default settings."""

from hwqat.models.spec import ModelSpec
from hwqat.targets.serving import ServingBytes, ServingShape, rounded_up

PROMPT_STEP = 2048  # tokens in one pass, whose logits are never computed
CACHE_STEP = 256  # the cache grows by so many tokens, and a block's is copied as it does


def serving_bytes(spec: ModelSpec, context: int) -> ServingBytes:
    shape, itemsize = ServingShape.of(spec), spec.dtype.itemsize
    cache = shape.cache_bytes(rounded_up(context, CACHE_STEP), shape.window + PROMPT_STEP, itemsize=itemsize)
    step = itemsize * min(context, PROMPT_STEP) * (shape.wide + shape.narrow)
    return ServingBytes(cache, step + 2 * cache // len(spec.structure.blocks) + 4 * spec.vocabulary)
