"""The `hwqat` command."""

import gc
import io
import signal
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any

import click

import hwqat
from hwqat.cli.backends import backends
from hwqat.cli.chat import chat
from hwqat.cli.compare import compare
from hwqat.cli.export import export
from hwqat.cli.launch import follow_launcher, launch, launcher_options, planned_ranks, take_launcher_flags
from hwqat.distributed import world
from hwqat.errors import RunError, UserError
from hwqat.machine_errors import explaining
from hwqat.running.registry import find_recipe, ready_configs, recipe_named, recipe_names
from hwqat.signals import check_system
from hwqat.terminal import IgnoringBrokenPipe, hush_imports, say


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            check_system()
            with explaining():
                return super().invoke(ctx)
        except (UserError, RunError) as error:
            _report(f"Error: {error}")
            ctx.exit(2 if isinstance(error, UserError) else 1)
        except KeyboardInterrupt as stop:
            _report(str(stop) or "Stopped.")
            ctx.exit(128 + getattr(stop, "signal", signal.SIGINT))


def _report(message: str) -> None:
    if world.size() == 1:
        say(message)
    else:
        from hwqat.distributed.collectives import report_failure

        report_failure(message)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hwqat")
def main() -> None:
    """Make a language model small without making it worse, on any device.

    Start with `hwqat run qat`, which needs no data and no flags.
    """
    hush_imports()
    # The libraries make a million objects that live to the end. Looking for garbage among them would take a
    # second during the imports.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # data and models write any character, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")


for command in backends, chat, compare, export:
    main.add_command(command)


class _Run(click.Command):
    """Its help ends with the keys of the recipe that the command line names."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if set(args) & set(ctx.help_option_names):
            ctx.meta["recipe"] = next((one for one in map(recipe_named, args) if one in recipe_names()), None)
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from hwqat.config.writing import key_help

        if name := ctx.meta.get("recipe"):
            with formatter.section(f"Keys of {name}, with their defaults"):
                formatter.write_dl(list(key_help(find_recipe(name).config())))
        formatter.write_paragraph()
        formatter.write_text(f"`hwqat recipes show {name or 'RECIPE'}` prints the keys as a file to edit.")


@main.command(cls=_Run)
@click.argument(
    "recipe", shell_complete=lambda ctx, param, start: [n for n in recipe_names() if n.startswith(start)]
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--config", metavar="FILE|NAME", help="A config: hwqat's, torchtune's or a ready one.")
@click.option("--device", metavar="auto|NAME[:INDEX]", help="See `hwqat backends list`.")
@click.option("--dry-run", is_flag=True, help="Check everything and print the plan, without loading weights.")
@click.option("--overwrite", is_flag=True, help="Replace the results that are in output_dir.")
@click.option(
    "--resume", is_flag=True, help="Continue from the newest checkpoint in output_dir, if it has one."
)
@launcher_options
@click.pass_context
def run(ctx: click.Context, /, recipe: str, overrides: tuple[str, ...], **options: Any) -> None:
    """Run a recipe. `hwqat recipes list` names them."""
    flags = take_launcher_flags(options)
    if flags and not options["dry_run"]:
        given = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
        arguments = [name if value is True else f"{name}={value}" for name, value in given.items()]
        ctx.exit(launch(flags, ["run", *arguments, recipe, *overrides]))
    if flags:  # a plan needs to know how many ranks there would be, but not the ranks themselves
        ctx.with_resource(world.assuming(planned_ranks(flags), int(flags.get("nproc-per-node", 1))))
    follow_launcher()
    report = hwqat.run(recipe, overrides=overrides, **options)

    from hwqat.cli.summary import print_summary
    from hwqat.distributed import collectives

    if world.is_lead():
        # A model's report is in its folder, so its run has succeeded even if nobody reads the summary.
        with redirect_stdout(IgnoringBrokenPipe(sys.stdout)) if report.model else nullcontext():
            print_summary(report)
            sys.stdout.flush()
    collectives.leave()


@main.group()
def recipes() -> None:
    """List the recipes and show their configs."""


@recipes.command("list")
def list_recipes() -> None:
    """Say what each recipe and each ready config is for."""
    for name in recipe_names():
        click.echo(f"{name:<10}{find_recipe(name).summary}")
    click.echo("\nReady configs, for --config:")
    for name, path in ready_configs().items():
        click.echo(f"{name:<22}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


@recipes.command()
@click.argument("recipe")
def show(recipe: str) -> None:
    """Print a recipe's complete config, to redirect to a file and edit."""
    from hwqat.config.writing import to_yaml

    chosen = find_recipe(recipe)
    click.echo(f"# {chosen.summary}\n# hwqat run {recipe} --config FILE")
    click.echo(to_yaml(chosen.config()), nl=False)


@recipes.command()
@click.argument("file")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def translate(file: str, overrides: tuple[str, ...]) -> None:
    """Print hwqat's own config for a torchtune one, with what replaces each key that is not honoured."""
    from hwqat.config.loading import load_config
    from hwqat.config.writing import to_yaml
    from hwqat.running.request import read_request

    request = read_request(None, file, overrides)
    config = load_config(find_recipe(request.recipe).config, request.settings)
    flags = f" --device {request.device}" if request.device else ""
    flags += " --resume" if request.resume else ""
    for line in f"hwqat run {request.recipe} --config FILE{flags}", *request.notes:
        click.echo(f"# {' '.join(line.split())}")
    click.echo(to_yaml(config), nl=False)
