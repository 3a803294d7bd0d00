"""Survey transformers' model types, and write families.md. Given some types, it only prints theirs."""

import contextlib
import io
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from hwqat.testing import make_assets
from hwqat_conformance.survey import Outcome, families, survey

PAGE = Path(__file__).with_name("families.md")
OPENING = """# Model families

`make families` writes this page. For each causal and image-text type of transformers {version}, it builds a
tiny random model, and runs `quantize` and two steps of `qat` on it with text. transformers alone must then
load each result, with the source's class and tensors, and give the logits that hwqat does. That tests a
family's code, and says nothing of its quality. [Models](models.md) says how towers and experts are
treated, and each [runtime](runtimes.md) has its own list. An encoder's type, such as `bert`, passes only
as a decoder, with `is_decoder` set. Its encoders and masked language models are refused.

Of {total} types, {built} can be built: **{passed} pass** ({share:.1%}), the plan refuses {refused}, and
{failed} fail. The other {absent} need a package that is not installed, or their configs do not shrink
to a model that transformers runs.

| Remark | Meaning |
|---|---|
| w4a16 only | transformers expands such a model as it loads it, so it holds one scheme, without activations |
| experts in float | transformers cannot load the experts packed. llama.cpp's schemes pack them |
| scales searched only | The blocks do not form a sequence, so calibration does not use the data |
"""


def quietly(text: str, family: str) -> Outcome:
    silence = io.StringIO()
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        with contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
            outcome = survey(family, text, Path(folder))
        print(outcome.family, outcome.status, outcome.remark, flush=True)
        return outcome


def cause(remark: str) -> str:
    """Of a refusal, without the type and the remedy."""
    return remark.rpartition("does not take: ")[2].partition(". ")[0].removesuffix(".")


def page(outcomes: list[Outcome]) -> str:
    counts = Counter(one.status for one in outcomes)
    absent, total = counts["not built"], len(outcomes)
    numbers = {status: counts[status] for status in ("passed", "refused", "failed")}
    numbers |= {"total": total, "built": total - absent, "absent": absent}
    rows: dict[tuple[str, str], list[str]] = {}
    for one in outcomes:
        remark = "" if one.status == "not built" else cause(one.remark).replace("|", "\\|")
        rows.setdefault((one.status, remark), []).append(f"`{one.family}`")
    order = sorted(rows, key=lambda row: (("passed", "refused", "failed", "not built").index(row[0]), row[1]))
    table = [f"| {status} | {remark} | {', '.join(rows[status, remark])} |" for status, remark in order]
    opening = OPENING.format(
        version=version("transformers"), share=counts["passed"] / (total - absent), **numbers
    )
    return "\n".join([opening, "| Outcome | Remark | Types |", "|---|---|---|", *table, ""])


def main(chosen: list[str]) -> None:
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as folder, ProcessPoolExecutor(mp_context=context) as pool:
        outcomes = list(pool.map(partial(quietly, make_assets(Path(folder)).text), chosen or families()))
    if not chosen:
        PAGE.write_text(page(outcomes), encoding="utf-8")
    sys.exit(any(one.status == "failed" for one in outcomes))


if __name__ == "__main__":
    main(sys.argv[1:])
