"""From the model to an ExecuTorch program whose products run in XNNPACK."""

from typing import Any

import torch
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass

from hwqat.errors import RunError, first_few
from hwqat.models.weights import Weights
from hwqat.targets.executorch.decoder import CachedDecoder


@torch.no_grad()
def lower(weights: Weights, context: int, constants: dict[str, Any]) -> bytes:
    """Return the program, with the method `forward` and one for each of the `constants`."""
    example = torch.zeros(1, 3, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    shapes = {1: torch.export.Dim("length", min=1, max=context - 1)}, None
    traced = torch.export.export(CachedDecoder(weights, context), example, dynamic_shapes=shapes)
    # Only the products, which are nearly all of the work: each further operator makes the lowering slower.
    precisions = [ConfigPrecisionType.DYNAMIC_QUANT, ConfigPrecisionType.FP32]
    products = XnnpackPartitioner([LinearConfig], precisions, per_op_mode=True)
    edge = to_edge_transform_and_lower(
        traced,
        partitioner=[products],
        constant_methods=constants,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    _check_delegated(edge.exported_program())
    config = ExecutorchBackendConfig(
        # The runner passes its own tensors, whose lengths vary.
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    return bytes(edge.to_executorch(config).buffer)


def _check_delegated(program: Any) -> None:
    """Refuse a program that still holds codes: a delegate takes its weights with it."""
    left = [name for name in program.graph_signature.buffers if name.endswith(".codes")]
    if layers := [name.removeprefix("model.").removesuffix(".codes") for name in left]:
        raise RunError(f"XNNPACK did not take {len(layers)} quantized layers ({first_few(layers, 4)}).")
