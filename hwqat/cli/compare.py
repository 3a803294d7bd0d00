"""`hwqat compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from hwqat.backend.discovery import select
from hwqat.errors import UserError
from hwqat.output.tables import aligned, megabytes, metrics_table
from hwqat.plan_log import PlanLog

if TYPE_CHECKING:
    from hwqat.evaluation.comparison import Comparison, Mean


@click.command()
@click.argument("float_model", metavar="FLOAT")
@click.argument("others", metavar="OTHER...", nargs=-1, required=True)
@click.option(
    "--data", default="self", metavar="SOURCE", help="As data.eval. By default FLOAT writes the text."
)
@click.option(
    "--tokens", type=click.IntRange(1), default=8192, show_default=True, help="About so many count."
)
@click.option("--tasks", default="", metavar="NAME,...", help="lm-eval's tasks, or a folder of your own.")
@click.option("--limit", type=click.IntRange(1), help="Examples of each task at most.")
@click.option("--chat", is_flag=True, help="Put the tasks' prompts in FLOAT's chat template.")
@click.option(
    "--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="A new file for it."
)
@click.option("--device", default="auto", metavar="auto|NAME[:INDEX]", help="See `hwqat backends list`.")
@click.option("--trust-remote-code", is_flag=True, help="Let the models run Python code of their own.")
def compare(
    float_model: str,
    others: tuple[str, ...],
    data: str,
    tokens: int,
    tasks: str,
    limit: int | None,
    chat: bool,
    json_file: Path | None,
    device: str,
    trust_remote_code: bool,
) -> None:
    """Measure folders and GGUF files, anyone's, against the FLOAT model that they were made from."""
    backend = select(device)  # before torch is imported, so that a vendor's package cannot break that
    if json_file and (json_file.exists() or not json_file.parent.is_dir()):
        raise UserError(f"--json {json_file} should be a new file, in a folder that exists.")

    from hwqat.config.loading import load_config
    from hwqat.config.schema import EvalData, TaskConfig
    from hwqat.kernels.device import DeviceContext
    from hwqat.planning.context import RunContext
    from hwqat.running import comparing
    from hwqat.sources.source import ModelSource

    config, log = load_config(EvalData, {"eval": data, "max_eval_tokens": tokens}), PlanLog(shown=True)
    task_config = load_config(TaskConfig, {"tasks": tasks, "limit": limit, "chat": chat})
    backend.activate()
    run = RunContext("compare", DeviceContext.open(backend, log, "fp32"), log)
    found = comparing.compare(ModelSource(float_model, trust_remote_code), others, config, run, task_config)
    if json_file:
        json_file.write_text(found.model_dump_json(indent=2) + "\n", encoding="utf-8")
    click.echo("\n".join(_lines(found)))


def _lines(found: Comparison) -> list[str]:
    def cell(mean: Mean, form: str) -> str:
        return f"{mean.value:{form}}" + (f" ± {mean.error:{form}}" if mean.error else "")

    rows = [["", "size", "KL", "top-1", "perplexity", *["exact match"] * bool(found.answers)]]
    for one in found.models:
        means = [cell(one.kl, ".4f"), cell(one.top1, ".1%"), cell(one.perplexity, ".2f")]
        means += [cell(one.exact_match, ".0%")] if one.exact_match else []
        rows.append([one.name, megabytes(one.bytes), *means])
    answers = f", and the exact match on {found.answers:,} rows" * bool(found.answers)
    lines = [
        *aligned(rows),
        f"Measured on {found.tokens:,} tokens of {found.data}{answers}. ± is the standard error.",
    ]
    lines += aligned(metrics_table({one.name: one.tasks for one in found.models if one.tasks}))
    notes = {one.note: [same.name for same in found.models if same.note == one.note] for one in found.models}
    return lines + [f"{', '.join(names)}: {note}" for note, names in notes.items() if note]
