"""Settling how a model is quantized: each weight's scheme, and whether and on how much it is calibrated."""

from hwqat.config.schema import Quantization, TrainedQuantization
from hwqat.errors import UserError
from hwqat.grids.schemes import MIXES
from hwqat.kernels import int8_gradients
from hwqat.kernels.choosing import Use
from hwqat.models.assignment import DEFAULT_TARGET
from hwqat.models.prepare import QuantPlan
from hwqat.models.spec import ModelSpec
from hwqat.models.structure import matches
from hwqat.plan_log import PlanLog
from hwqat.targets.assigning import assign
from hwqat.targets.registry import SERVED
from hwqat.targets.saving import store_of

MIN_TOKENS = 4096
MIN_TOKENS_IF_SMALL = 16384  # under a size budget or below 4 bits, where more tokens do most
TOKENS_PER_INPUT = 4  # with fewer, compensation fits the sample and not the layer


def plan_quantization(
    spec: ModelSpec,
    config: Quantization,
    log: PlanLog,
    obstacle: str | None = None,
    runtime: str = DEFAULT_TARGET,
) -> QuantPlan:
    """Settle each weight's scheme, and the tokens to calibrate on. An `obstacle` rules calibration out."""
    assignment, structure = assign(spec, config, runtime), spec.structure
    linear = assignment.of_role("linear")
    log.decide("scheme", str(assignment))
    if assignment.asked and assignment.asked not in MIXES and not config.budget_key:
        log.note(f"Layers too uneven for {assignment.asked}'s blocks of 256 get llama-quantize's fallback.")
    floats = (key for key in structure.experts if key not in assignment.schemes)
    if left := [key for key in floats if not matches(key, config.skip)]:
        share = sum(structure.shapes[key].numel() for key in left) / structure.parameters
        log.note(
            f"The experts, {share:.0%} of the model, stay in float: transformers cannot load this family's "
            "packed. llama.cpp's schemes, such as quant.scheme=q4_0, pack them."
        )
    log.decide("size", f"about {store_of(spec, assignment).size(assignment) / 1e6:,.1f} MB")
    trained = config if isinstance(config, TrainedQuantization) else TrainedQuantization()
    if trained.backward == "int8":
        if not (count := sum(scheme.name in int8_gradients.SCHEMES for scheme in linear.values())):
            needed = f"layers in {' or '.join(int8_gradients.SCHEMES)} with symmetric weights"
            raise UserError(f"quant.backward=int8 needs {needed}, and this run has {assignment}.")
        log.decide("backward", f"int8, in {count} of {len(linear)} quantized linear layers")

    obstacle = "quant.start_step, whose float steps would undo it" if trained.start_step else obstacle
    if obstacle and config.init == "calibrated":
        raise UserError(f"quant.init=calibrated cannot work with {obstacle}. Use quant.init=rtn.")
    if config.budget_key and (obstacle or config.init == "rtn"):
        cause = obstacle or "quant.init=rtn"
        raise UserError(
            f"{config.budget_key} chooses schemes by calibration, so it cannot work with {cause}."
        )
    tokens, widest = 0, 0
    if not obstacle and config.init != "rtn":
        widest = max(structure.layout(f"{name}.weight").features[1] for name in linear)
        least = MIN_TOKENS_IF_SMALL if config.budget_key or assignment.is_below_4_bits else MIN_TOKENS
        tokens = config.calibration_tokens or max(least, TOKENS_PER_INPUT * widest)
    elif config.calibration_tokens:
        raise UserError("quant.calibration_tokens has no effect, because this run rounds to nearest.")
    log.decide("init", f"calibrated, on up to {tokens:,} tokens" if tokens else "round to nearest")
    if not tokens and assignment.with_input_scales:
        log.note(
            "Without calibration, the scale that each nvfp4-w4a4 layer stores for its inputs is 1, which "
            "clips them at 2,688."
        )
    if not tokens and assignment.kv_cache:
        log.note("Without calibration, the cache's scales are 1, which clips keys and values at 448.")
    if assignment.target == SERVED:
        log.note(
            "transformers cannot load experts as they are stored here, so only vLLM and hwqat run the result."
        )
    use: Use = "int8 training" if trained.backward == "int8" else "training"
    return QuantPlan(assignment, tokens, config.positive_scales, use, TOKENS_PER_INPUT * widest)
