"""The `hwqat` command."""

from typing import Any

import click

import hwqat
from hwqat.cli.backends import backends
from hwqat.errors import RunError, UserError
from hwqat.recipe import find_recipe, recipe_names
from hwqat.terminal import say


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, RunError) as error:
            say(f"Error: {error}")
            ctx.exit(2 if isinstance(error, UserError) else 1)
        except KeyboardInterrupt:
            say("Stopped.")
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hwqat")
def main() -> None:
    """Make a language model small without making it worse, on any device.

    Start with `hwqat run qat`, which needs no data and no flags.
    """


main.add_command(backends)


@main.command()
@click.argument(
    "recipe", shell_complete=lambda ctx, param, start: [n for n in recipe_names() if n.startswith(start)]
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--config", metavar="FILE", help="A YAML config. KEY=VALUE wins over it.")
@click.option("--device", default="auto", metavar="auto|NAME[:INDEX]", help="See `hwqat backends list`.")
@click.option("--dry-run", is_flag=True, help="Check everything and print the plan, without loading weights.")
@click.option("--overwrite", is_flag=True, help="Replace the results that are in output_dir.")
def run(recipe: str, **options: Any) -> None:
    """Run a recipe. `hwqat recipes list` names them."""
    from hwqat.cli.summary import print_summary

    print_summary(hwqat.run(recipe, **options))


@main.group()
def recipes() -> None:
    """List the recipes and show their configs."""


@recipes.command("list")
def list_recipes() -> None:
    """Say what each recipe does."""
    for name in recipe_names():
        click.echo(f"{name:<10}{find_recipe(name).summary}")


@recipes.command()
@click.argument("recipe")
def show(recipe: str) -> None:
    """Print a recipe's complete config, to redirect to a file and edit."""
    from hwqat.config.writing import to_yaml

    chosen = find_recipe(recipe)
    click.echo(
        f"# {chosen.summary}\n# hwqat run {recipe} --config FILE\n{to_yaml(chosen.config())}", nl=False
    )
