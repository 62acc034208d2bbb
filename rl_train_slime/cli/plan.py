from rl_train_slime.cli.arguments import JsonOption, Overrides, RecipeArgument, SlurmOption
from rl_train_slime.errors import UserError
from rl_train_slime.progress import say
from rl_train_slime.recipes import load_recipe


def plan(
    recipe: RecipeArgument, overrides: Overrides = None, as_json: JsonOption = False, slurm: SlurmOption = False
) -> None:
    """Check a recipe and print what would run, without running it."""
    from rl_train_slime.launch.missing_inputs import missing_inputs
    from rl_train_slime.launch.planning import dry_run
    from rl_train_slime.launch.slurm.script import sbatch_script

    if as_json and slurm:
        raise UserError("--json prints data and --slurm prints a script. Choose one.")
    loaded = load_recipe(recipe, overrides or ())
    if slurm:
        print(sbatch_script(loaded, recipe, overrides or ()))
        for note in missing_inputs(loaded):  # The script usually goes to a file, unread.
            say(note)
    else:
        planned = dry_run(loaded)
        print(planned.model_dump_json(indent=2) if as_json else planned.describe())
