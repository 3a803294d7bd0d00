"""What a report's figures mean for shipping the model, and what to try next."""

import numpy as np

from hwqat.output.report import Quality, Report

MORE_BYTES = 1.1
LEAST_TOKENS = 1000  # fewer say little of other text
WORTHWHILE = 0.05  # of the KL that training starts from
# llama.cpp publishes these KLs for Llama-3-8B with an imatrix.
SCALE = "For scale, llama.cpp's files of Llama-3-8B have 0.03 as Q4_K_M, 0.08 as Q3_K_M and 0.33 as Q2_K."
JUDGEMENTS = {
    0.04: "On such text, it is close enough to ship for most uses.",
    0.15: "It is a clear loss, so try the model on your own task before you ship it.",
    np.inf: "It is a large loss, which users will notice.",
}


def in_plain_words(report: Report) -> str | None:
    """Return the size and quality in words, if the run measured its model against the float one."""
    quality = report.quality
    if not (quality and quality.float and quality.result.kl is not None and quality.result.top1 is not None):
        return None
    size, kl = shipped_bytes(report, quality), quality.result.kl
    facts = (
        f"The model takes {size / 1e6:,.1f} MB, {size / quality.float.bytes:.0%} of the float one. It "
        f"picks the same next token {quality.result.top1:.1%} of the time, and its KL from it is {kl:.3g}. "
        f"That is measured on {quality.tokens:,} tokens of {quality.data}."
    )
    if quality.recovered is None:
        return facts
    if quality.tokens < LEAST_TOKENS:
        return f"{facts} So few tokens do not tell whether it is good enough to ship."
    return f"{facts} {next(words for most, words in JUDGEMENTS.items() if kl <= most)} {SCALE}"


def next_steps(report: Report) -> list[str]:
    """Return what to try next, if the run imitates the float model."""
    quality, steps = report.quality, []
    if not quality or quality.recovered is None:
        return []
    size = shipped_bytes(report, quality)
    if report.estimates:
        sizes, kls = np.array([(one.bytes, one.kl) for one in report.estimates]).T
        size = max(size, int(sizes[0]))  # the estimates allow for the largest header
        now, then = np.interp([size, MORE_BYTES * size], sizes, kls)
        if then < 0.95 * now:
            larger = f"quant.size={MORE_BYTES * size / 1e6:.4g}MB"
            steps.append(f"{larger} would take an estimated {1 - then / now:.0%} off the KL of the weights.")
    elif not (report.target and report.target.name == "executorch"):
        steps.append(
            f"quant.size={size / 1e6:.4g}MB spends the same bytes on the layers that need them most."
        )
    if not report.speed:
        steps.append("The qat recipe trains the model after calibrating it.")
    elif line := what_training_added(report):
        steps.append(line)
    return [*steps, "hwqat compare sets the model beside any other file of it, on your own text."]


def what_training_added(report: Report) -> str | None:
    """Return a line on what training gained and where it pays more, for a run that imitates."""
    quality = report.quality
    if not (report.speed and quality and quality.recovered is not None):
        return None
    name, start = ("calibrated", quality.calibrated) if quality.calibrated else ("rounded", quality.ptq)
    share = 1 - (quality.result.kl or 0) / start.kl if start and start.kl else 0
    if share >= WORTHWHILE:
        return f"Training took {share:.0%} off the {name} model's KL. More train.steps may take off more."
    added = f"took {share:.1%} off the {name} model's KL" if share >= 0.0005 else "added nothing measurable"
    return f"Training {added}. It pays more with fewer bits, and in longer runs on your own data.train."


def how_answers_end(report: Report) -> str | None:
    if not (found := report.endings):
        return None
    before, after = found.float, found.result
    return (
        f"Of {after.answers} sampled answers, {after.looping / after.answers:.0%} loop and "
        f"{after.unfinished / after.answers:.0%} more do not stop within {found.tokens:,} tokens. The float "
        f"model has {before.looping / before.answers:.0%} and {before.unfinished / before.answers:.0%}."
    )


def shipped_bytes(report: Report, quality: Quality) -> int:
    """Return the size of the runtime's file, with its header and vocabulary, or else of the weights."""
    return report.target.bytes if report.target else quality.result.bytes
