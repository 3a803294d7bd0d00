"""Trying a GGUF file in llama.cpp, as a user's chat would."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hwqat.errors import RunError
from hwqat.targets.gguf.server import PROGRAM, Ask, serving
from hwqat.targets.probe import Predicted, Probe

LIKELIEST = 64
SPARE_TOKENS = 8


def missing_program() -> str | None:
    if shutil.which(PROGRAM):
        return None
    return (
        f"llama.cpp's {PROGRAM} is not on the PATH (conda-forge and Homebrew have llama.cpp). "
        "To check the file: llama-cli -m FILE."
    )


def predict(path: Path, probe: Probe, vocabulary: int, splits_alike: bool) -> Predicted:
    """Run the file. `splits_alike`: nothing is known that would give llama.cpp other tokens."""
    context, remarks = len(probe.ids) + SPARE_TOKENS, []
    with ExitStack() as stack:
        try:
            ask = stack.enter_context(serving(path, context))
            written = (
                ask("/apply-template", messages=probe.messages)["prompt"] if probe.messages else probe.prompt
            )
        except RunError as error:
            stack.close()
            ask = stack.enter_context(serving(path, context, "--no-jinja", "--chat-template", "chatml"))
            cause = str(error).splitlines()[-1]
            remarks.append(f"llama.cpp cannot run the chat template: {cause}")
            written = ""
        if written and ask("/tokenize", content=written, add_special=True)["tokens"] != probe.prompt_ids:
            remarks.append(_difference(written, probe.prompt, splits_alike))
        plain = ask("/tokenize", content="a")["tokens"][-1]
        rows = [_next(ask, probe.ids[: place + 1].tolist(), plain, vocabulary) for place in probe.places]
        ends = {one: _forced(ask, [plain], one, n_predict=2)["stop_type"] for one in probe.stops}
    return Predicted("llama.cpp", torch.stack(rows), [one for one in ends if ends[one] != "eos"], remarks)


def _difference(written: str, prompt: str, splits_alike: bool) -> str:
    """Return why llama.cpp's prompt has other tokens, or raise if nothing explains that."""
    if not prompt.endswith(written):  # it takes away a template's BOS token, and adds its own
        return f"llama.cpp writes a chat as {written[:300]!r}, and transformers as {prompt[:300]!r}."
    line = "llama.cpp splits a prompt into other tokens than the model's tokenizer does."
    if splits_alike:
        raise RunError(line)
    return line


def _next(ask: Ask, ids: list[int], plain: int, vocabulary: int) -> Tensor:
    """Return the likeliest next tokens' log-probabilities. It tells them only if it writes a whole letter."""
    (written,) = _forced(ask, ids, plain, n_predict=1, n_probs=LIKELIEST)["completion_probabilities"]
    told = written["top_logprobs"]
    row = torch.full((vocabulary,), -torch.inf)
    values = [torch.nan if one["logprob"] is None else one["logprob"] for one in told]
    row[[one["id"] for one in told]] = torch.tensor(values)
    return row


def _forced(ask: Ask, ids: list[int], token: int, **options: int) -> dict[str, Any]:
    answer: dict[str, Any] = ask(
        "/completion", prompt=ids, temperature=0, logit_bias=[[token, 1e4]], **options
    )
    return answer
