"""What the user hears of the kernels that vLLM would choose."""

import re

from hwqat.errors import UserError
from hwqat.targets.vllm.selector import CACHE, CAPABILITIES, EXPERTS, Choices, Layer

SUFFIX = re.compile(r"(ScaledMM)?(Linear)?Kernel$")


def describe(choices: Choices) -> tuple[str, list[str]]:
    """Return each GPU's kernels as one line, and a note for each kind of layer that one of them cannot run.

    A layer that no GPU has a kernel for is refused.
    """
    notes: dict[tuple[int, str], str] = {}
    for layer, by_gpu in choices.items():
        lacking = {capability: one.refusal for capability, one in by_gpu.items() if not one.kernel}
        if len(lacking) == len(by_gpu):
            raise UserError(
                f"vLLM has no kernel for {layer.name} ({_kind(layer)}) on sm80, sm90 or sm100. On sm90: "
                f"{lacking[90]}\n{_remedy(layer)}"
            )
        for capability, cause in lacking.items():
            what = f"{layer.name} and its like ({_kind(layer)})"
            note = (
                f"On sm{capability}, vLLM has no kernel for {what}, and so cannot serve this model. {cause}"
            )
            notes.setdefault((capability, _kind(layer)), note)
    return "; ".join(f"sm{one}: {_kernels(choices, one)}" for one in CAPABILITIES), list(notes.values())


def _kernels(choices: Choices, capability: int) -> str:
    found = dict.fromkeys((_kind(layer), by_gpu[capability].kernel) for layer, by_gpu in choices.items())
    is_mixed = len({kind for kind, _ in found}) > 1
    named = ((kind, SUFFIX.sub("", kernel or "none")) for kind, kernel in found)
    return ", ".join(f"{name} for {kind}" if is_mixed else name for kind, name in named)


def _kind(layer: Layer) -> str:
    if layer.scheme is None:
        return "the cache"
    return f"{layer.scheme.name} experts" if layer.kind == EXPERTS else layer.scheme.name


def _remedy(layer: Layer) -> str:
    return "Leave quant.kv_cache out." if layer.kind == CACHE else "Give it another scheme with quant.layers."
