"""The tensors inside a `.pte` file, as ExecuTorch's schema/program.fbs lays them out."""

import struct
from collections.abc import Callable
from pathlib import Path

from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.exir._serialize.generated.executorch_flatbuffer.Program import Program

SEGMENT_FIELDS = 4, 6  # where a DataSegment's table lists its offset and its size


def finder(path: Path) -> Callable[[bytes], bool]:
    """Return a test of whether a tensor is among the file's constants, maybe padded, or its delegates'."""
    file = deserialize_pte_binary(path.read_bytes())
    stored = [*(buffer.storage for buffer in file.program.constant_buffer), *file.named_data.buffers]
    return lambda tensor: any(data.startswith(tensor) for data in stored)


def sharing(program: bytes, embedding: bytes) -> bytes | bytearray:
    """Return the program with one copy of an embedding that is tied to the head.

    ExecuTorch writes two: the embedding's among its constants, and the head's in a segment for XNNPACK.
    A segment is an offset and a size in the file, so the second can lie inside the first.
    """
    file = deserialize_pte_binary(program)
    named, constants = file.named_data, [buffer.storage for buffer in file.program.constant_buffer]
    constant = next(index for index, data in enumerate(constants) if data.startswith(embedding))
    copy = named.buffers.index(embedding)
    named.buffers[copy] = b"\0"
    # Segments are sorted by offset, so this one has to come first after that of the constants.
    named.pte_data = dict(sorted(named.pte_data.items(), key=lambda entry: entry[1].buffer_index != copy))
    data = bytearray(bytes(serialize_pte_binary(file)))
    root = Program.GetRootAs(data)
    outer, inner = root.ConstantSegment(), root.Segments(root.NamedData(0).SegmentIndex())._tab
    start = root.Segments(outer.SegmentIndex()).Offset() + outer.Offsets(constant)
    for field, value in zip(SEGMENT_FIELDS, (start, len(embedding)), strict=True):
        struct.pack_into("<Q", data, inner.Pos + inner.Offset(field), value)
    return data
