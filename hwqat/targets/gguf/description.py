"""What a GGUF file says of itself: its name, licence, base model and type."""

import gguf
import torch

from hwqat.grids.schemes import grid_of
from hwqat.models.assignment import Assignment
from hwqat.output.report import Origin
from hwqat.targets.gguf.tensors import FILE_TYPE, FILE_TYPES

# The bits per weight of llama-quantize's mixes of Llama-3.1-8B. Ollama has a name for each of these, and none
# for the IQ types.
MIX_BITS = {
    "Q2_K_S": 2.97,
    "Q2_K": 3.16,
    "Q3_K_S": 3.64,
    "Q3_K_M": 4.00,
    "Q3_K_L": 4.30,
    "Q4_K_S": 4.67,
    "Q4_K_M": 4.89,
    "Q5_K_S": 5.57,
    "Q5_K_M": 5.70,
    "Q6_K": 6.56,
    "Q8_0": 8.50,
}


def file_type(assignment: Assignment | None, dtype: torch.dtype) -> gguf.LlamaFileType:
    """Return the file's type. A mix of hwqat's own gets that of llama.cpp's mix of the nearest size."""
    if assignment is None:
        return FILE_TYPES[dtype]
    structure = assignment.structure
    if assignment.asked or {*assignment.of_role("linear").values()} == {assignment.main}:
        return FILE_TYPES[assignment.asked or assignment.main.name]
    counts = {key: structure.shapes[key].numel() for key in assignment.schemes if key not in structure.ties}
    bits = sum(
        count * grid_of(assignment.schemes[key]).bits_per_weight(structure.width(key))
        for key, count in counts.items()
    ) / sum(counts.values())
    return FILE_TYPE["MOSTLY_" + min(MIX_BITS, key=lambda name: abs(MIX_BITS[name] - bits))]


def add_origin(writer: gguf.GGUFWriter, origin: Origin) -> None:
    """Add what is known of the origin. The writer leaves an empty text out."""
    writer.add_name(origin.name)
    writer.add_license(origin.license or "")
    writer.add_license_name(origin.license_name or "")
    writer.add_license_link(origin.license_link or "")
    if origin.base_model:
        owner, _, name = origin.base_model.rpartition("/")
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, name)
        writer.add_base_model_organization(0, owner)
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{origin.base_model}")
