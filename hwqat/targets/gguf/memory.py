"""What llama-server allocates beside the weights, with its default settings."""

from hwqat.models.spec import ModelSpec
from hwqat.targets.gguf.architecture import Settings
from hwqat.targets.serving import WIDE_TENSORS, ServingBytes, ServingShape, rounded_up

SLOTS = 4  # sequences, which share the cache's tokens, but each have a window and a state
BATCH = 512  # tokens in one pass
CELLS = 256  # the cache's tokens are a multiple of it


def serving_bytes(spec: ModelSpec, settings: Settings, context: int) -> ServingBytes:
    """Return the cache's bytes, and at most those of the compute and output buffers under flash attention."""
    shape, cells = ServingShape.of(spec), rounded_up(context, CELLS)
    kept = rounded_up(SLOTS * shape.window + BATCH, CELLS) if "attention.sliding_window" in settings else None
    masked = cells + min(cells, kept or 0)
    # All is in fp32, but that a mask is cast to fp16 before the blocks run.
    widest = max(spec.vocabulary + shape.wide // WIDE_TENSORS, shape.wide)  # a gap may lie before the logits
    token = max(4 * widest + 4 * masked, 6 * masked) + 4 * shape.narrow
    return ServingBytes(shape.cache_bytes(cells, kept, SLOTS), BATCH * token + 4 * SLOTS * spec.vocabulary)
