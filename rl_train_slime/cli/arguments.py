"""Arguments that several commands share."""

from typing import Annotated

import typer

RecipeArgument = Annotated[str, typer.Argument(help="A shipped recipe's name, or a TOML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys. slime.FLAG=VALUE passes a flag on to slime."),
]
RehearseOption = Annotated[bool, typer.Option("--rehearse", help="Try the launch on the CPU, with a tiny model.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")]
