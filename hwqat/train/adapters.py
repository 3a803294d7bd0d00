"""Adding LoRA adapters to a model, and saving them as peft does."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import save_file

from hwqat.config.schema import Lora
from hwqat.distributed import collectives
from hwqat.distributed.dtensors import whole
from hwqat.errors import UserError
from hwqat.grids.schemes import grid_of, make_scheme
from hwqat.kernels.device import DeviceContext, host_memory
from hwqat.kernels.layer_kernels import REFERENCE, LayerKernels
from hwqat.layers.lora import base_layer
from hwqat.layers.packed import PackedLinear
from hwqat.models.spec import ModelSpec
from hwqat.models.structure import ModelStructure
from hwqat.sources.generation_settings import GENERATION
from hwqat.sources.source import ModelSource
from hwqat.sources.tokenizer import save_tokenizer


def adapted_layers(structure: ModelStructure, config: Lora) -> list[str]:
    structure.check_patterns("lora.targets", config.targets, list(structure.linear))
    if not (found := [name for name in structure.linear if structure.selects(name, config.targets or ["*"])]):
        tower = structure.towers[0].rpartition(".")[2]
        raise UserError(f"lora.targets matches only layers of a tower. Name that too, as in {tower}.*.mlp.")
    return found


def add_adapters(model: Any, spec: ModelSpec, config: Lora, context: DeviceContext) -> None:
    targets = adapted_layers(spec.structure, config)
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=int(config.alpha) if config.alpha == int(config.alpha) else config.alpha,
        lora_dropout=config.dropout,
        target_modules=targets,
        use_dora=config.dora,
        fan_in_fan_out=not set(targets).isdisjoint(spec.structure.conv1d_layers),
    )
    inject_adapter_in_model(settings, model)
    if config.quantize_base:
        _pack_base(model, spec, context)
    for name in targets:
        _start_in_fp32(model.get_submodule(name))


def save_adapter(model: Any, source: ModelSource, folder: Path) -> None:
    """Write the adapter as peft does, into a new folder. Every rank calls it, and the lead writes."""
    config = model.peft_config["default"]
    base = source.named  # which may be an adapter itself
    config.base_model_name_or_path = str(Path(base.name).resolve()) if base.is_folder else base.name
    config.revision = base.revision.resolved if base.revision and base.revision.initial else None
    config.target_modules = sorted(config.target_modules)  # a set's order differs from run to run
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = {f"base_model.model.{key}": whole(value).cpu().contiguous() for key, value in state.items()}

    def write() -> None:
        folder.mkdir()
        config.save_pretrained(folder)
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        save_tokenizer(source.tokenizer, folder)
        model.generation_config.to_json_file(folder / GENERATION)  # with any end of turn that it learnt

    collectives.on_lead(write)


@torch.no_grad()
def _start_in_fp32(layer: Any) -> None:
    """Restart a new adapter in fp32: peft rounds it to the frozen weight's dtype, which must not matter."""
    for parameter in layer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    layer.reset_lora_parameters("default", True)
    for magnitude in layer.lora_magnitude_vector.values():
        weight = layer.base_layer.weight.float()
        magnitude.weight.copy_(torch.linalg.vector_norm(weight, dim=0 if layer.fan_in_fan_out else 1))


def _pack_base(model: Any, spec: ModelSpec, context: DeviceContext) -> None:
    grid = grid_of(make_scheme("w4a16", scale_dtype=spec.dtype))
    spared = {*spec.structure.sensitive, *spec.structure.tower_layers}
    for name in host_memory().each(name for name in spec.structure.linear if name not in spared):
        module = model.get_submodule(name)
        layer, layout = base_layer(module), spec.structure.layout(f"{name}.weight")
        if layout.inputs_first or layer.weight.shape[1] % grid.block_size:
            needed = f"plain linear layers whose width {grid.block_size} divides"
            raise UserError(f"lora.quantize_base needs {needed}, which {name} is not.")
        kernels = LayerKernels(grid, layout, context.dtype, context.matmul, REFERENCE)
        packed = PackedLinear(grid.encode_by_rows(layer.weight), layer.bias, kernels, shardable=True)
        model.set_submodule(name if layer is module else f"{name}.base_layer", packed)
