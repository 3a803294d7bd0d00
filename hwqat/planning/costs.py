"""The memory that calibration works in, from the model's shapes alone. It does not grow with its depth."""

from dataclasses import dataclass

from hwqat.calibration.block_sequence import TOKENS_AT_ONCE
from hwqat.models.prediction import LOGITS_AT_ONCE, MIN_TOKENS_AT_ONCE
from hwqat.models.structure import ModelStructure

HEAP_GAPS = 2  # on a CPU, the tensors that wait lie among those that pass, which takes so many times the room


@dataclass(frozen=True)
class BlockSizes:
    """Numbers of values, in the largest block."""

    parameters: int
    matrix: int
    """In its largest linear layer."""
    widest: int
    """Of the inputs of a linear layer."""
    inputs: int
    """For one token, over all its linear layers."""
    squared_inputs: int
    outputs: int
    width: int
    """Of a hidden state."""
    vocabulary: int

    @classmethod
    def of(cls, structure: ModelStructure) -> "BlockSizes":
        def inside(block: str) -> list[str]:
            return [key for key in structure.keys if key.startswith(f"{block}.")]

        def count(keys: list[str]) -> int:
            return sum(structure.shapes[key].numel() for key in keys)

        keys = max(map(inside, structure.blocks), key=count, default=[])
        shapes = [
            structure.shapes[f"{name}.weight"][:: -1 if structure.is_transposed(name) else 1]
            for name in structure.linear
            if f"{name}.weight" in keys
        ]
        vocabulary, width = structure.shapes[f"{structure.embedding}.weight"]
        return cls(
            parameters=count(keys),
            matrix=max((out * inputs for out, inputs in shapes), default=0),
            widest=max((inputs for _, inputs in shapes), default=0),
            inputs=sum(inputs for _, inputs in shapes),
            squared_inputs=sum(inputs**2 for _, inputs in shapes),
            outputs=sum(out for out, _ in shapes),
            width=width,
            vocabulary=vocabulary,
        )

    @property
    def logits(self) -> int:
        """In one chunk."""
        return max(MIN_TOKENS_AT_ONCE * self.vocabulary, LOGITS_AT_ONCE)


def held_blocks(sizes: BlockSizes, depth: int, tokens: int) -> float:
    """The further bytes that weighing takes with all blocks on the device, and a batch's activations."""
    return 4 * depth * (sizes.parameters + min(tokens, TOKENS_AT_ONCE) * (sizes.inputs + sizes.outputs))


def calibration_stages(
    sizes: BlockSizes, tokens: int, itemsize: int, spills_activations: bool, is_host: bool
) -> dict[str, float]:
    """The bytes at the peak of each. `itemsize` is the compute dtype's."""
    batch, block = min(tokens, TOKENS_AT_ONCE), 4 * sizes.parameters
    kept_for_backward = batch * (sizes.inputs + 3 * sizes.outputs) * 4
    # Five hidden states, and each layer's input in the float model. Siblings share theirs.
    waiting = (
        0 if spills_activations else tokens * (5 * sizes.width * 4 + (sizes.inputs + sizes.widest) * itemsize)
    )
    solver = 4 * (2 * sizes.widest**2 + 8 * sizes.matrix + 4 * batch * sizes.widest)
    return {
        "weighing the tokens": block + max(kept_for_backward, 4 * 5 * sizes.logits),
        "calibrating a block": block + waiting * (HEAP_GAPS if is_host else 1) + solver,
    }
