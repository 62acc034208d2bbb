"""The `rl-train` command."""

import sys

import typer

from rl_train_slime.cli import doctor, plan, preset, recipes, run
from rl_train_slime.errors import UserError

__all__ = ["main"]

app = typer.Typer(
    help="Train code models with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(plan.plan)
app.command()(recipes.recipes)
app.command()(doctor.doctor)
app.command(hidden=True)(preset.preset)


def main() -> None:
    try:
        app(prog_name="rl-train")
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
