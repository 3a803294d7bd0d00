"""Writing a model as a Hugging Face folder, and proving that transformers reads back what was meant."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners import lora
from safetensors.torch import save_file
from torch import Tensor, nn

from hwqat import ranks
from hwqat.errors import RunError
from hwqat.formats import compressed
from hwqat.formats.report import Layer
from hwqat.formats.shards import gathered, whole
from hwqat.formats.source import ModelSource, quiet
from hwqat.formats.weight_files import WeightFiles
from hwqat.place import is_lead
from hwqat.quant.qat import Adapter, QatLinear, merge
from hwqat.quant.reference import QuantizedWeight
from hwqat.quant.schemes import Scheme


@dataclass(frozen=True)
class Saved:
    layers: list[Layer]
    quantized_share: float

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)


def save_model(model: Any, source: ModelSource, folder: Path) -> Saved:
    """Merge the adapters, pack the QAT layers, and keep the rest in the source's dtype.

    Every rank calls it, as it does each function here. The lead writes.
    """
    skeleton, scheme = source.skeleton(), _scheme_of(model)
    files = WeightFiles(skeleton, folder)
    layers: dict[str, Layer] = {}
    quantized = []
    for key, value in _final_tensors(model, skeleton, source.dtype):
        name = key.rpartition(".")[0] or key
        if isinstance(value, QuantizedWeight):
            assert scheme is not None
            tensors = {f"{name}.{part}": t for part, t in compressed.layer_tensors(value, scheme).items()}
            kind, count = scheme.name, value.codes.numel()
            quantized.append(count)
        else:
            tensors = {key: value.cpu().contiguous()}
            kind, count = str(value.dtype).removeprefix("torch."), value.numel()
        if is_lead():
            files.add(tensors)
        before = layers.get(name, Layer(name=name, scheme=kind, parameters=0, bytes=0))
        size = before.bytes + sum(tensor.nbytes for tensor in tensors.values())
        layers[name] = before.model_copy(update={"parameters": before.parameters + count, "bytes": size})

    entries: dict[str, Any] = {"dtype": str(source.dtype).removeprefix("torch.")}
    if scheme:
        packed = {name for name, layer in layers.items() if layer.scheme == scheme.name}
        modules = dict(skeleton.named_modules())
        floats = [
            name for name, module in modules.items() if isinstance(module, nn.Linear) and name not in packed
        ]
        entries |= compressed.config_entries(
            scheme, floats, any(type(modules[n]) is not nn.Linear for n in packed)
        )

    def complete() -> None:
        files.close()
        with quiet():
            source.tokenizer.save_pretrained(folder)
        # save_pretrained refuses generation configs that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
        config = folder / "config.json"
        config.write_text(
            json.dumps(json.loads(config.read_bytes()) | entries, indent=2) + "\n", encoding="utf-8"
        )

    ranks.on_lead(complete)
    return Saved(list(layers.values()), sum(quantized) / sum(layer.parameters for layer in layers.values()))


def verify_model(model: Any, source: ModelSource, saved: ModelSource) -> None:
    """Raise unless transformers finds in `saved` each code, scale and float of `model`."""
    loaded = saved.load_stored(source.dtype)
    state = loaded.state_dict()
    for key, expected in _final_tensors(model, source.skeleton(), source.dtype):
        if not isinstance(expected, QuantizedWeight):
            same = key in state and torch.equal(state[key].to(expected.dtype), expected.cpu())
        elif saved.scheme and (
            found := compressed.loaded_weight(loaded.get_submodule(key.removesuffix(".weight")), saved.scheme)
        ):
            same = torch.equal(found.codes, expected.codes.cpu()) and torch.equal(
                found.scales, expected.scales.cpu()
            )
        else:
            same = key in state and torch.equal(state[key], expected.dequantize(source.dtype).cpu())
        if not same:
            raise RunError(f"transformers does not load {key} back as it was saved.")


def save_adapter(model: Any, source: ModelSource, folder: Path) -> None:
    config = model.peft_config["default"]
    base = Path(source.name)
    config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else source.name
    config.target_modules = sorted(config.target_modules)  # a set's order differs from run to run
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = {f"base_model.model.{key}": whole(value).cpu().contiguous() for key, value in state.items()}

    def write() -> None:
        config.save_pretrained(folder)
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        source.tokenizer.save_pretrained(folder)

    ranks.on_lead(write)


def _scheme_of(model: nn.Module) -> Scheme | None:
    return next((module.kernels.scheme for module in model.modules() if isinstance(module, QatLinear)), None)


def _final_tensors(
    model: Any, skeleton: Any, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
    """Each tensor of the plain model's state, one at a time, and a tied one once."""
    seen = set()
    for key, blank in skeleton.state_dict(keep_vars=True).items():
        if id(blank) in seen:
            continue
        seen.add(id(blank))
        path, _, attribute = key.rpartition(".")
        module = model.get_submodule(path)
        layer = module.base_layer if isinstance(module, lora.Linear) else module
        with gathered(module, recurse=layer is not module):
            tensor = getattr(layer, attribute).detach()
            if attribute == "weight" and layer is not module:
                tensor = _merged(tensor, module)
            if attribute == "weight" and isinstance(layer, QatLinear):
                final: Tensor | QuantizedWeight = layer.quantized(tensor)
            else:
                # Buffers such as routing biases stay in fp32 whatever the model's dtype.
                final = tensor.to(dtype) if isinstance(blank, nn.Parameter) else tensor
        yield key, final


@torch.no_grad()
def _merged(weight: Tensor, layer: Any) -> Tensor:
    weight = merge(weight, Adapter.of(layer), layer.fan_in_fan_out)
    if "default" not in layer.lora_magnitude_vector:
        return weight
    inputs = 0 if layer.fan_in_fan_out else 1
    lengths: Tensor = layer.lora_magnitude_vector["default"].weight.unsqueeze(inputs)
    return weight * (lengths / weight.square().sum(inputs, keepdim=True).sqrt())
