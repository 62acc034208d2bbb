from rl_train_slime.cli.arguments import JsonOption, Overrides, RecipeArgument
from rl_train_slime.recipes import load_recipe


def plan(recipe: RecipeArgument, overrides: Overrides = None, as_json: JsonOption = False) -> None:
    """Check a recipe and print what would run, without running it."""
    from rl_train_slime.launch.planning import dry_run

    planned = dry_run(load_recipe(recipe, overrides or ()))
    print(planned.model_dump_json(indent=2) if as_json else planned.describe())
