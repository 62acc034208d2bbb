import typer

from rl_train_slime.cli.arguments import Overrides, RecipeArgument, RehearseOption
from rl_train_slime.recipes import load_recipe


def run(recipe: RecipeArgument, overrides: Overrides = None, rehearse: RehearseOption = False) -> None:
    """Train. The same run.dir again resumes."""
    from rl_train_slime.launch.launcher import launch
    from rl_train_slime.rehearsal.rehearse import rehearse_launch

    start = rehearse_launch if rehearse else launch
    raise typer.Exit(start(load_recipe(recipe, overrides or ())))
