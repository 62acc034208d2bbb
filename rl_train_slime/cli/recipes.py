import rich
from rich.table import Table

from rl_train_slime.recipes import load_recipe, shipped_names


def recipes() -> None:
    """List the shipped recipes."""
    from rl_train_slime.launch.engine_table import engine_of

    table = Table("Recipe", "Engine", "GPUs", "Reward", "Trains", box=None)
    for recipe in map(load_recipe, shipped_names()):
        engine = engine_of(recipe)
        gpus = str(engine.gpus(recipe)) if engine.needs_gpus else f"up to {engine.gpus(recipe)}"
        table.add_row(recipe.name, recipe.engine, gpus, recipe.reward, recipe.description)
    rich.print(table)
