"""Reading the state dict of a model that release 0.2.0 prepared, as in a Trainer's checkpoint."""

from typing import Any

from torch import Tensor, nn

from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.weight_quantizer import quantized_weights, stored_params


def migrate_state_dict(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Change such a state dict in place. It has other names, and no scales for embeddings or experts."""
    if not (old := [key for key in state if key.endswith(".spacing")]):
        return
    state |= {key.removesuffix("spacing") + "steps": state.pop(key) for key in old}
    names = {module: prefix + name for name, module in model.named_modules()}
    first_keys = {parameter: prefix + key for key, parameter in model.named_parameters()}
    for module, name, quantizer in quantized_weights(model):
        if isinstance(module, QatLinear):
            if module.scales is None:
                state.pop(f"{names[module]}.scales", None)
        elif quantizer.params(name) and (weight := state.get(first_keys[getattr(module, name)])) is not None:
            kernels = quantizer.by_weight[name]
            params = kernels.grid.params_by_range(kernels.layout.to_rows(weight))
            state |= {f"{names[quantizer]}.{key}": x for key, x in stored_params(name, params).items()}
