"""Writing settings and parts into a GGUF file, and reading them back by the `gguf` package's arithmetic."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from torch import Tensor

from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import MIXES, grid_of
from hwqat.grids.tensors import QuantizedWeight, row_slices
from hwqat.kernels.device import host_memory
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weights
from hwqat.targets.gguf.architecture import Settings
from hwqat.targets.gguf.blocks import BLOCK_SCHEMES, to_blocks
from hwqat.targets.gguf.parts import Part

TYPE, FILE_TYPE = gguf.GGMLQuantizationType, gguf.LlamaFileType
BLOCK_TYPES = {name: TYPE[name.upper()] for name in (*BLOCK_SCHEMES, "mxfp4")}
FLOAT_TYPES = {torch.float16: TYPE.F16, torch.bfloat16: TYPE.BF16, torch.float32: TYPE.F32}
FILE_TYPES: dict[object, gguf.LlamaFileType] = {
    **{name: FILE_TYPE[f"MOSTLY_{name.upper()}"] for name in {*BLOCK_SCHEMES, *MIXES} - {*MIXES.values()}},
    **{name: FILE_TYPE[f"MOSTLY_{name.upper()}_S"] for name in MIXES.values()},  # the nearest to one type
    "mxfp4": FILE_TYPE.MOSTLY_MXFP4_MOE,
    torch.float16: FILE_TYPE.MOSTLY_F16,
    torch.bfloat16: FILE_TYPE.MOSTLY_BF16,
    torch.float32: FILE_TYPE.ALL_F32,
}
ENTRY_BYTES = 144  # at most, for a tensor: a name of 64 bytes, its description, and padding to 32


def start(path: Path, architecture: str, file_type: int, settings: Settings) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    return writer


def add_parts(writer: gguf.GGUFWriter, parts: Iterable[Part], weights: Weights, folder: Path) -> None:
    """Add the parts to the writer. It holds all until the end, so they wait in files in `folder`."""
    for part in host_memory().each(parts):
        data, stored = _encode(part, weights)
        data = Spill(folder)(data.reshape(*part.shape[:-1], -1))
        writer.add_tensor(part.name, data.numpy(), raw_dtype=stored)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def most_bytes(part: Part, scheme: Scheme | None, dtype: torch.dtype) -> int:
    """Return at most how many bytes a part adds to a file, if the model's floats are of that `dtype`."""
    block, size = 1, 4 if part.is_wide or part.change or scheme else dtype.itemsize
    if scheme and part.keeps_codes:
        block, size = gguf.GGML_QUANT_SIZES[BLOCK_TYPES[scheme.name]]
    return torch.Size(part.shape).numel() // block * size + ENTRY_BYTES


def differing_parts(reader: gguf.GGUFReader, parts: Iterable[Part], weights: Weights) -> list[str]:
    stored = {tensor.name: tensor for tensor in reader.tensors}
    return [part.name for part in host_memory().each(parts) if not _holds(stored[part.name], part, weights)]


def differing_settings(reader: gguf.GGUFReader, stated: Mapping[str, gguf.GGUFValue]) -> list[str]:
    """Return the keys that the file lacks, or has with another value."""

    def agrees(found: object, value: Any) -> bool:
        is_float = isinstance(value[0] if isinstance(value, list) else value, float)
        return bool(found == (torch.tensor(value, dtype=torch.float32).tolist() if is_float else value))

    fields = reader.fields
    return [
        key
        for key, one in stated.items()
        if key not in fields or not agrees(fields[key].contents(), one.value)
    ]


def _holds(stored: gguf.ReaderTensor, part: Part, weights: Weights) -> bool:
    """Compare a stored tensor with its part. Columns move as floats here, so a scale left behind shows."""
    weight, data = weights.load(part.key), stored.data.reshape(-1, stored.data.shape[-1])
    if isinstance(weight, Tensor) or not part.keeps_codes:
        weight = part.values(weights).reshape(len(data), -1)
    elif part.rows is not None:
        weight = weight.rows(part.rows)

    def ours(rows: slice) -> Tensor:
        if isinstance(weight, Tensor):
            return weight[rows].float()
        values = weight.rows(rows).dequantize(torch.float32)
        return values if part.columns is None else values[:, part.columns]

    return stored.data.shape[:-1] == part.shape[:-1] and all(
        torch.equal(torch.tensor(gguf.dequantize(data[rows], stored.tensor_type)), ours(rows))
        for rows in row_slices(weight if isinstance(weight, Tensor) else weight.codes)
    )


def _encode(part: Part, weights: Weights) -> tuple[Tensor, gguf.GGMLQuantizationType]:
    """Return the bytes of a part, and their type."""
    weight, assignment = weights.load(part.key), weights.assignment
    if assignment and isinstance(weight, QuantizedWeight) and part.keeps_codes:
        scheme, weight = assignment.schemes[part.key], part.codes(weight)
        blocks = to_blocks(weight, grid_of(scheme)) if scheme.name in BLOCK_SCHEMES else _mxfp4_blocks(weight)
        return blocks, BLOCK_TYPES[scheme.name]
    values = part.values(weights)
    if part.is_wide:
        values = values.float()
    elif assignment:  # beside fp16 scales, a 16-bit matrix is loaded in fp32
        values = next((values.to(t) for t in FLOAT_TYPES if torch.equal(values.to(t), values)), values)
    return values.contiguous().view(torch.uint8), FLOAT_TYPES[values.dtype]


def _mxfp4_blocks(weight: QuantizedWeight) -> Tensor:
    """Return MXFP4 blocks: an exponent and 32 codes, with code n low and code n + 16 high in byte n."""
    pairs, scales = weight.codes.reshape(-1, 2, 16).mT.reshape(-1, 32), weight.scales.reshape(-1, 1)
    return torch.cat([compress_mx_scale(scales.float(), torch.uint8), pack_fp4_to_uint8(pairs)], dim=1)
