"""`hwqat chat`."""

import io
import sys
from collections.abc import Iterator
from typing import Any

import click

from hwqat.backend.discovery import select
from hwqat.plan_log import PlanLog
from hwqat.terminal import say


@click.command()
@click.argument("model")
@click.option("--device", default="auto", metavar="auto|NAME[:INDEX]", help="See `hwqat backends list`.")
@click.option("--system", help="A system message.")
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="0, the default, is greedy.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, help="Fixes the sampling.")
@click.option(
    "--max-new-tokens", type=click.IntRange(1), default=512, show_default=True, help="In an answer."
)
@click.option("--base", help="The float model for an adapter, in place of the one that it names.")
@click.option("--revision", help="The hub revision of MODEL.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model run Python code of its own.")
def chat(
    model: str,
    device: str,
    system: str | None,
    temperature: float,
    seed: int,
    max_new_tokens: int,
    **opening: Any,
) -> None:
    """Talk to MODEL: a hub name, or the folder of a model, an adapter or a run.

    Each line of the input is a turn. Ctrl-C stops an answer, and Ctrl-D ends the chat.
    """
    backend = select(device)  # before torch is imported, so that a vendor's package cannot break that

    from hwqat.inference.conversation import Conversation
    from hwqat.inference.generation import TextGenerator
    from hwqat.inference.model import inference_model
    from hwqat.kernels.device import DeviceContext
    from hwqat.sources.source import ModelSource
    from hwqat.targets.saving import read_weights

    source = ModelSource(model, **opening)
    source.check_folder()
    conversation = Conversation(source, system, max_new_tokens)
    backend.activate()
    context = DeviceContext.open(backend, PlanLog(shown=True))
    loaded = inference_model(source, read_weights(source), context)
    write = TextGenerator(loaded)
    backend.seed(seed)
    say(f"{source} on {backend.name}. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    for line in _lines():
        conversation.reply(loaded, write, line, temperature=temperature)


def _lines() -> Iterator[str]:
    """Yield the lines that are not blank. Only a terminal gets a prompt, so a pipe holds only answers."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # a tokenizer fails on Python's stand-ins for stray bytes
        sys.stdin.reconfigure(errors="replace")
    is_typed = sys.stdin.isatty()
    while True:
        click.echo("> " if is_typed else "", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            click.echo(nl=is_typed, err=True)
            return
        if line.strip():
            yield line.rstrip("\r\n")
