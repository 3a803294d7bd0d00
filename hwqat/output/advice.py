"""What a report's figures mean for shipping the model, and what to try next."""

from collections.abc import Mapping

import numpy as np

from hwqat.output.falls import has_fallen, in_words, may_have_fallen
from hwqat.output.report import Change, Quality, Results
from hwqat.output.tables import exact_match, megabytes

MORE_BYTES = 1.1
MORE_BITS = 0.5  # for each weight, which about halves the KL
LARGEST = 0.97  # of the most that a budget can use, which allows for its header
LEAST_TOKENS = 1000  # fewer say little of other text
LEAST_RIGHT_ANSWERS = 30
WORTHWHILE = 0.05  # of the KL that training starts from
# llama.cpp publishes these KLs for Llama-3-8B with an imatrix.
SCALE = "For scale, llama.cpp's files of Llama-3-8B have 0.03 as Q4_K_M, 0.08 as Q3_K_M and 0.33 as Q2_K."
JUDGEMENTS = {
    0.04: "On such text, it is close enough to ship for most uses.",
    0.15: "It is a clear loss, so try the model on your own task before you ship it.",
    np.inf: "It is a large loss, which users will notice.",
}


def in_plain_words(report: Results) -> str | None:
    """Return the size and quality in words, if the run measured its model against the float one."""
    quality = report.quality
    if not (quality and quality.float and quality.result.kl is not None and quality.result.top1 is not None):
        return None
    share = report.bytes / quality.float.bytes
    size = f"The model takes {megabytes(report.bytes)}, {share:.0%} of the float one."
    where = f"That is measured on {quality.tokens:,} tokens of {quality.data}."
    if report.learns:
        own, before = quality.result.perplexity, quality.float.perplexity
        fit = f"Its perplexity is {own:.2f}, and the source's {before:.2f}."
        sentences = [size, fit, where, doubt(report)]
    else:
        fit = (
            f"It picks the same next token {quality.result.top1:.1%} of the time, and its KL from it is "
            f"{quality.result.kl:.3g}."
        )
        sentences = [size, fit, where, _judgement(report, quality)]
    is_telling = quality.result.exact_match or quality.float.exact_match
    sentences.insert(0 if is_telling else len(sentences), task_score(report))
    return " ".join(filter(None, sentences))


def measured_on(quality: Quality) -> str:
    answers = (
        f" The exact match is on {quality.answers:,} rows, with its standard error."
        if quality.answers
        else ""
    )
    return f"Measured on {quality.tokens:,} tokens of {quality.data}.{answers}"


def task_score(report: Results) -> str | None:
    quality = report.quality
    if not (quality and quality.answers and quality.float):
        return None
    if not (quality.result.exact_match or quality.float.exact_match):
        return (
            f"Neither the result nor the source gives any of the {quality.answers:,} held-out answers "
            "exactly. That is usual for answers in free text."
        )
    return (
        f"The result gives {exact_match(quality.result)} of the {quality.answers:,} held-out answers "
        f"exactly, and the source {exact_match(quality.float)}."
    )


def doubt(report: Results) -> str | None:
    """Return a line on a score that is much lower than the source's, though that may be chance."""
    if not (lower := _lower_scores(report)) or any(map(has_fallen, lower)):
        return None
    return f"{in_words(lower[0])}. That may be noise, so measure on more rows before you ship the model."


def _judgement(report: Results, quality: Quality) -> str | None:
    if _lower_scores(report):
        return doubt(report) or "Whatever its KL, it does its task worse than the source, so it is not ready."
    if quality.recovered is None:
        return None
    if quality.tokens < LEAST_TOKENS:
        if (quality.answers or 0) * (quality.result.exact_match or 0) >= LEAST_RIGHT_ANSWERS:
            return "It does its task about as well as the source."
        return "So few tokens do not tell whether it is good enough to ship."
    return f"{next(words for most, words in JUDGEMENTS.items() if (quality.result.kl or 0) <= most)} {SCALE}"


def _lower_scores(report: Results) -> list[Change]:
    return list(filter(may_have_fallen, report.changes or ()))


def larger_size(report: Results) -> str | None:
    """Return a line that names the next size to try, if quantizing may have lowered a score."""
    if not (_lower_scores(report) and report.quantized_share) or report.learns:
        return None
    if report.target and report.target.name == "executorch":  # it takes no size
        return "Try quant.scheme=w8a16 next."
    size = report.bytes + MORE_BITS * sum(one.parameters for one in report.layers or ()) / 8
    if report.estimates and report.bytes >= LARGEST * report.estimates[-1].bytes:
        return "No larger size is left, so keep the layers that matter most in float, with quant.skip."
    return f"Try quant.size={float(f'{size / 1e6:.3g}'):g}MB next, which has half a bit more for each weight."


def which_size(sizes: Mapping[str, Results]) -> str | None:
    """Return a line on the smallest size that keeps the source's scores, if those tell anything."""
    scored = {name: one for name, one in sizes.items() if any(x.before for x in one.changes or ())}
    if not scored or any(one.learns for one in sizes.values()):
        return None
    if kept := [name for name, one in scored.items() if not _lower_scores(one)]:
        return f"{kept[0]} is the smallest of these sizes that does its task about as well as the source."
    return f"Each of these sizes has a lower score than the source. {larger_size([*scored.values()][-1])}"


def next_steps(report: Results) -> list[str]:
    """Return what to try next, if a score fell or the run imitates the float model."""
    quality, steps = report.quality, list(filter(None, [larger_size(report)]))
    if not quality or quality.recovered is None:
        return steps
    if steps:
        steps.append(
            "The qat recipe, with the task's rows as data.train, may win the score back at this size."
        )
    else:
        steps += filter(None, [_better_use_of_bytes(report)])
        steps.append(what_training_added(report) or "The qat recipe trains the model after calibrating it.")
    return [*steps, "hwqat compare sets the model beside any other file of it, on your own text."]


def _better_use_of_bytes(report: Results) -> str | None:
    if not report.estimates:
        line = (
            f"quant.size={report.bytes / 1e6:.4g}MB spends the same bytes on the layers that need them most."
        )
        return None if report.target and report.target.name == "executorch" else line
    sizes, kls = np.array([(one.bytes, one.kl) for one in report.estimates]).T
    size = max(report.bytes, int(sizes[0]))  # the estimates allow for the largest header
    now, then = np.interp([size, MORE_BYTES * size], sizes, kls)
    if then >= 0.95 * now:
        return None
    larger = f"quant.size={MORE_BYTES * size / 1e6:.4g}MB"
    return f"{larger} would take an estimated {1 - then / now:.0%} off the KL of the weights."


def what_training_added(report: Results) -> str | None:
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


def how_answers_end(report: Results) -> str | None:
    if not (found := report.endings):
        return None
    before, after = found.float, found.result
    return (
        f"Of {after.answers} sampled answers, {after.looping / after.answers:.0%} loop and "
        f"{after.unfinished / after.answers:.0%} more do not stop within {found.tokens:,} tokens. The float "
        f"model has {before.looping / before.answers:.0%} and {before.unfinished / before.answers:.0%}."
    )
