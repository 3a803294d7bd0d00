"""A GGUF file for llama.cpp, with the model's own codes and scales in its blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from torch import Tensor

from hwqat.errors import UserError
from hwqat.models.source import ModelSource
from hwqat.models.weights import Contents
from hwqat.targets.compressed_tensors.experts import expert_stacks
from hwqat.targets.compressed_tensors.layout import Coded, StoredSchemes
from hwqat.targets.gguf.architecture import ARCH, Architecture
from hwqat.targets.gguf.vocabulary import Vocabulary

TYPE, FILE_TYPE = gguf.GGMLQuantizationType, gguf.LlamaFileType
BLOCK_TYPES = {"q4_0": TYPE.Q4_0, "q8_0": TYPE.Q8_0, "mxfp4": TYPE.MXFP4}
FLOAT_TYPES = {torch.float16: TYPE.F16, torch.bfloat16: TYPE.BF16, torch.float32: TYPE.F32}
FILE_TYPES = {
    "q4_0": FILE_TYPE.MOSTLY_Q4_0,
    "q8_0": FILE_TYPE.MOSTLY_Q8_0,
    "mxfp4": FILE_TYPE.MOSTLY_MXFP4_MOE,
    torch.float16: FILE_TYPE.MOSTLY_F16,
    torch.bfloat16: FILE_TYPE.MOSTLY_BF16,
    torch.float32: FILE_TYPE.ALL_F32,
}


@dataclass(frozen=True)
class _Part:
    """A tensor of the file: the `rows` of one of the model's, or all of it."""

    name: str
    key: str
    shape: tuple[int, ...]
    rows: Tensor | None = None
    offset: float = 0.0

    def values(self, contents: Contents) -> Tensor:
        values = contents.values(self.key, torch.float32)
        if self.rows is not None:
            values = (values.flatten(0, 1) if values.ndim == 3 else values)[self.rows]
        return (values.float() + self.offset if self.offset else values).reshape(self.shape)


class GgufFile:
    def __init__(self, source: ModelSource) -> None:
        if source.schemes:
            _check_schemes(source.schemes)
        self._architecture = Architecture(source.config)
        self._vocabulary = Vocabulary(source.tokenizer, source.vocabulary)
        self.notes = self._architecture.notes

    def write(self, contents: Contents, path: Path) -> None:
        source, writer = contents.source, gguf.GGUFWriter(path, self._architecture.name)
        writer.add_file_type(FILE_TYPES[source.scheme.name if source.scheme else source.dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._architecture.describe(writer)
        self._vocabulary.describe(writer, contents.generation.eos_token_id)
        if (divisors := self._architecture.rope_divisors()) is not None:
            writer.add_tensor("rope_freqs.weight", divisors.numpy())
        for part in self._parts(contents):
            data, kind = _encode(part, contents)
            writer.add_tensor(part.name, data.reshape(*part.shape[:-1], -1).numpy(), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def differences(self, contents: Contents, path: Path) -> list[str]:
        reader = gguf.GGUFReader(path)
        stored = {tensor.name: tensor for tensor in reader.tensors}
        differences = [
            part.name
            for part in self._parts(contents)
            if not torch.equal(
                torch.tensor(gguf.dequantize(stored[part.name].data, stored[part.name].tensor_type)),
                part.values(contents).float(),
            )
        ]
        same_tokens = reader.fields[gguf.Keys.Tokenizer.LIST].contents() == self._vocabulary.tokens
        return differences + ([] if same_tokens else ["the vocabulary"])

    def _parts(self, contents: Contents) -> Iterator[_Part]:
        architecture, stacks = self._architecture, expert_stacks(contents.skeleton)
        names = gguf.get_tensor_name_map(architecture.family.arch, architecture.config.num_hidden_layers)
        for key in contents.tensors:
            shape = tuple(contents.skeleton.get_parameter(key).shape)
            if key in stacks:
                yield from _expert_parts(key, shape)
                continue
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise UserError(f"llama.cpp's {architecture.name} architecture has no place for {key}.")
            rows = None
            if architecture.family.arch == ARCH.LLAMA and key.split(".")[-2] in ("q_proj", "k_proj"):
                # Here llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
                rows = torch.arange(shape[0]).view(-1, 2, architecture.head_size // 2).mT.flatten()
            # Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight.
            yield _Part(name, key, shape, rows, float(architecture.family.is_gemma and "norm" in key))


def _check_schemes(schemes: StoredSchemes) -> None:
    for layer, scheme in {"": schemes.main, **schemes.exceptions}.items():
        if scheme.name not in BLOCK_TYPES:
            nearest = "q8_0" if scheme.weight_bits == 8 else "q4_0"
            remedy = f"{nearest} or float for {layer} and its like" if layer else f"quant.scheme={nearest}"
            raise UserError(
                f"GGUF cannot hold {scheme.name} exactly, and rounding again would undo the training. "
                f"Make the model with {remedy}."
            )


def _expert_parts(key: str, shape: tuple[int, ...]) -> Iterator[_Part]:
    """transformers joins each expert's gate and up matrices, which llama.cpp keeps apart."""
    *_, block, _, _, attribute = key.split(".")
    kinds = attribute.removesuffix("_proj").split("_")
    numbers = torch.arange(shape[0] * shape[1]).view(shape[:2])
    for kind, rows in zip(kinds, numbers.chunk(len(kinds), dim=1), strict=True):
        yield _Part(f"blk.{block}.ffn_{kind}_exps.weight", key, (*rows.shape, shape[2]), rows.flatten())


def _encode(part: _Part, contents: Contents) -> tuple[Tensor, gguf.GGMLQuantizationType]:
    """Bytes, and their type."""
    value = contents.tensors[part.key]
    if isinstance(value, Coded):
        return _blocks(value, part.rows), BLOCK_TYPES[value.scheme.name]
    values = part.values(contents)
    if values.ndim == 1 or "ffn_gate_inp" in part.name:  # llama.cpp takes vectors and routers in fp32
        values = values.float()
    elif contents.source.schemes:  # beside fp16 scales, a 16-bit matrix is loaded in fp32
        values = next((values.to(t) for t in FLOAT_TYPES if torch.equal(values.to(t), values)), values)
    return values.contiguous().view(torch.uint8), FLOAT_TYPES[values.dtype]


def _blocks(coded: Coded, rows: Tensor | None) -> Tensor:
    """A block is a scale and 32 codes. At 4 bits, byte n holds code n low and code n + 16 high."""
    weight = coded.weight if rows is None else coded.weight.rows(rows)
    codes, scales = weight.codes.reshape(-1, 32), weight.scales.reshape(-1, 1)
    if coded.scheme.name == "mxfp4":
        pairs = codes.view(-1, 2, 16).mT.reshape(-1, 32)
        return torch.cat([compress_mx_scale(scales.float(), torch.uint8), pack_fp4_to_uint8(pairs)], dim=1)
    if coded.scheme.weight_bits == 4:
        nibbles = (codes + 8).view(torch.uint8)
        codes = nibbles[:, :16] | nibbles[:, 16:] << 4
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], dim=1)
