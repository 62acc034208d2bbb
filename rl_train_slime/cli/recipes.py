import rich
from rich.table import Table

from rl_train_slime.recipes import load_recipe, shipped_names


def recipes() -> None:
    """List the shipped recipes."""
    table = Table("Recipe", "Engine", "GPUs", "Reward", "Trains", box=None)
    for recipe in map(load_recipe, shipped_names()):
        gpus = str(recipe.gpus.total) if recipe.engine == "slime" else "optional"
        table.add_row(recipe.name, recipe.engine, gpus, recipe.reward, recipe.description)
    rich.print(table)
