"""Writing a model as a Hugging Face folder, and proving that transformers reads back what was meant."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners import lora
from safetensors.torch import save_file
from torch import Tensor, nn

from hwqat.distributed import collectives
from hwqat.distributed.dtensors import gathered, whole
from hwqat.distributed.world import is_lead
from hwqat.errors import RunError
from hwqat.grids.reference import quantize_weight
from hwqat.grids.schemes import Scheme
from hwqat.layers.qat_linear import Adapter, QatLinear, merge
from hwqat.layers.qat_weights import Shadowed
from hwqat.models.source import ModelSource, quiet
from hwqat.output.report import Layer
from hwqat.targets.compressed_tensors import layout
from hwqat.targets.compressed_tensors.experts import stored_matrices
from hwqat.targets.compressed_tensors.layout import Coded, Role
from hwqat.targets.safetensors_files import WeightFiles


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
    skeleton, kinds = source.skeleton(), _quantized_weights(model)
    dtype = layout.load_dtype({scheme for scheme, _ in kinds.values()}, source.dtype)
    packed = {key.removesuffix(".weight"): kind for key, kind in kinds.items()}
    modules = dict(skeleton.named_modules())
    unusual = any(type(modules[n]) is not nn.Linear for n, (_, role) in packed.items() if role == "linear")
    files = WeightFiles(skeleton, folder)
    layers: dict[str, Layer] = {}
    quantized = []
    for key, value, exact in _final_tensors(model, skeleton, source.dtype):
        name = key.rpartition(".")[0] or key
        if isinstance(value, Coded):
            # What transformers expands as it loads, it expands in the dtype that the scales are stored in.
            scale_dtype = dtype if unusual or value.role == "experts" else value.scheme.scale_dtype
            tensors = _stored_tensors(key, value, model, skeleton, scale_dtype)
            kind, count = value.scheme.name, value.weight.codes.numel()
            quantized.append(count)
        else:
            tensors = {key: value.cpu().contiguous()}
            kind, count = str(value.dtype).removeprefix("torch."), value.numel()
        if is_lead():
            files.add(tensors)
        before = layers.get(name, Layer(name=name, scheme=kind, parameters=0, bytes=0))
        size = before.bytes + sum(tensor.nbytes for tensor in tensors.values())
        error = _rounding_error(value, exact) if isinstance(value, Coded) else before.error
        layers[name] = before.model_copy(
            update={"parameters": before.parameters + count, "bytes": size, "error": error}
        )

    entries: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch.")}
    if kinds:
        floats = [
            name for name, module in modules.items() if isinstance(module, nn.Linear) and name not in packed
        ]
        entries |= layout.config_entries(packed, floats, unusual)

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

    collectives.on_lead(complete)
    return Saved(list(layers.values()), sum(quantized) / sum(layer.parameters for layer in layers.values()))


def verify_model(model: Any, source: ModelSource, saved: ModelSource) -> None:
    """Raise unless transformers finds in `saved` each code, scale and float of `model`."""
    loaded = saved.load_stored(saved.dtype)
    state, kept = (
        loaded.state_dict(),
        {name for name, m in loaded.named_modules() if hasattr(m, "weight_scale")},
    )
    for key, expected, _ in _final_tensors(model, source.skeleton(), source.dtype):
        if not isinstance(expected, Coded):
            same = key in state and torch.equal(state[key].to(expected.dtype), expected.cpu())
        elif (name := key.removesuffix(".weight")) in kept:
            found = layout.read_tensors(loaded.get_submodule(name).state_dict(), expected.scheme)
            same = found.equals(expected.weight.to(torch.device("cpu")))
        else:
            values = expected.weight.dequantize(saved.dtype).cpu()
            same = key in state and torch.equal(state[key].flatten(0, -2), values)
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

    collectives.on_lead(write)


def _rounding_error(coded: Coded, exact: Tensor) -> float:
    exact = exact.flatten(0, -2).float()
    return float((coded.weight.dequantize(torch.float32) - exact).norm() / exact.norm().clamp(min=1e-30))


def _quantized_weights(model: Any) -> dict[str, tuple[Scheme, Role]]:
    """By the plain model's keys."""
    vocabulary = model.get_input_embeddings(), model.get_output_embeddings()
    found: dict[str, tuple[Scheme, Role]] = {}
    for name, module in model.named_modules():
        if isinstance(module, QatLinear):
            found[f"{name.removesuffix('.base_layer')}.weight"] = module.kernels.scheme, "linear"
        for attribute, kernels in module.rounding.items() if isinstance(module, Shadowed) else ():
            found[f"{name}.{attribute}"] = kernels.scheme, "vocabulary" if module in vocabulary else "experts"
    return found


def _stored_tensors(
    key: str, coded: Coded, model: Any, skeleton: Any, scale_dtype: torch.dtype
) -> dict[str, Tensor]:
    name, weight = key.removesuffix(".weight"), coded.weight.to(torch.device("cpu"))
    weight = replace(weight, scales=weight.scales.to(scale_dtype))
    matrices = {name: weight}
    if coded.role == "experts":
        matrices = {layer: weight.rows(rows) for layer, rows in stored_matrices(skeleton, key).items()}
    tensors = {
        f"{layer}.{part}": tensor
        for layer, matrix in matrices.items()
        for part, tensor in layout.layer_tensors(replace(coded, weight=matrix)).items()
    }
    if coded.role == "vocabulary":
        # compressed-tensors makes parameters of a layer's buffers, such as the factor of Gemma's embedding.
        tensors |= {part: buffer.cpu() for part, buffer in model.get_submodule(name).named_buffers(name)}
        # transformers ties a head's codes to the embedding's, but not its scales.
        for other, blank in skeleton.named_parameters(remove_duplicate=False):
            if other != key and blank is skeleton.get_parameter(key):
                tensors[f"{other}_scale"] = weight.scales.clone()
    return tensors


def _final_tensors(
    model: Any, skeleton: Any, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor | Coded, Tensor]]:
    """Each tensor of the plain model's state, as saved and as trained, one at a time and a tied one once.

    `dtype` is the source's.
    """
    seen, kinds = set(), _quantized_weights(model)
    # Where the model is loaded wider than its source, vectors such as norms might as well stay exact.
    for_vectors = layout.load_dtype({scheme for scheme, _ in kinds.values()}, dtype)
    for_matrices = dtype if for_vectors == torch.float32 else for_vectors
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
            final: Tensor | Coded = tensor  # buffers such as routing biases stay in fp32 in any model
            if key in kinds:
                scheme, role = kinds[key]
                is_linear = isinstance(layer, QatLinear)
                weight = (
                    layer.quantized(tensor) if is_linear else quantize_weight(tensor.flatten(0, -2), scheme)
                )
                final = Coded(scheme, weight, role)
            elif isinstance(blank, nn.Parameter):
                final = tensor.to(for_vectors if tensor.ndim == 1 else for_matrices)
        yield key, final, tensor


@torch.no_grad()
def _merged(weight: Tensor, layer: Any) -> Tensor:
    weight = merge(weight, Adapter.of(layer), layer.fan_in_fan_out)
    if "default" not in layer.lora_magnitude_vector:
        return weight
    inputs = 0 if layer.fan_in_fan_out else 1
    lengths: Tensor = layer.lora_magnitude_vector["default"].weight.unsqueeze(inputs)
    return weight * (lengths / weight.square().sum(inputs, keepdim=True).sqrt())
