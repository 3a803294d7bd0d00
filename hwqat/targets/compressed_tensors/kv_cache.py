"""Which attention modules get an FP8 cache, and the models that cannot have one."""

from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module

from hwqat.errors import UserError
from hwqat.models.assignment import Fp8Cache
from hwqat.models.spec import ModelSpec


def fp8_cache(spec: ModelSpec) -> Fp8Cache:
    """Return the cache of the modules for which compressed-tensors loads scales, or refuse the model."""
    config, structure = spec.config.get_text_config(), spec.structure
    layers = tuple(name for name, one in spec.outline.named_modules() if is_cached_attention_module(one))
    if not layers:
        raise _refusal("compressed-tensors finds no attention module with a cache in this model")
    if outside := [name for name in layers if not structure.is_in_block(name)]:
        raise _refusal(f"compressed-tensors would round the keys of {outside[0]} too")
    if getattr(config, "kv_lora_rank", None):
        raise _refusal("this model caches a latent vector, which has no heads")
    if getattr(config, "num_kv_shared_layers", 0):
        raise _refusal("some of this model's layers read the keys of others")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for key in (f"{name}.{part}_proj.weight" for name in layers for part in "kv"):
        if key in structure.shapes and structure.shapes[key][0] != heads * size:
            raise _refusal(f"{key} does not give the {heads} heads of {size} values that the config states")
    return Fp8Cache(layers, heads, size)


def _refusal(cause: str) -> UserError:
    return UserError(f"quant.kv_cache=fp8 cannot apply: {cause}. Leave it out.")
