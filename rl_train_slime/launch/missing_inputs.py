"""Find missing data and rewards for a plan, without reading rows, importing a user's code or using the network."""

import functools
import re
import symtable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from rl_train_slime.data import bundled
from rl_train_slime.data.locations import elsewhere
from rl_train_slime.data.reading.streams import explained, zip_around
from rl_train_slime.data.sides import Side
from rl_train_slime.errors import UserError, did_you_mean, printable
from rl_train_slime.launch import reward_server
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.loader import shipped_recipes
from rl_train_slime.rewards.addresses import JUDGE_VARIABLE, judge_url
from rl_train_slime.rewards.catalogue import JUDGED_REWARD

# With one of these, a module may have names that its source does not show.
_DYNAMIC_NAMES = re.compile(r"import\s*\*|__getattr__|globals\(\)|\bglobal\s|\bsetattr\(|\bexec\(")


def missing_inputs(recipe: Recipe) -> list[str]:
    """Notes rather than problems, since a plan is often made before the data, or on another machine."""
    notes = []
    for split in get_args(Side):
        try:
            _require_data(getattr(recipe.data, split))
        except UserError as error:
            notes.append(f"data.{split} is missing: {error}")
    for part in recipe.reward_parts:
        if ":" in part and (cause := _import_obstacle(part)):
            notes.append(f"The reward {part} is missing: {cause}")
    if JUDGED_REWARD in recipe.reward_parts and not judge_url(reward_server.environment_of(recipe)):
        notes.append(
            f"The judge that {JUDGED_REWARD} needs is missing. Export {JUDGE_VARIABLE}=http://HOST:PORT/v1 before "
            "the launch."
        )
    return list(map(printable, notes))  # A newline in a path would end a script's comment.


def _require_data(given: str | None) -> None:
    if given is None or given in bundled.SOURCES:
        return
    if given.startswith(bundled.PREFIX):
        raise UserError(f"{given} does not exist. {did_you_mean(given, bundled.SOURCES)}")
    path = Path(given).expanduser()
    with explained(given):
        if path.exists() or zip_around(path) or _is_nearby(path):
            return
    if given in _shipped_data():
        folder = path.parent  # Each shipped recipe's data is in a folder named after its source.
        raise UserError(f"{given} does not exist. Make it with: rl-train data prepare {folder.name} --out {folder}")
    raise UserError(f"{given} does not exist. Correct the path, or make the file with rl-train data prepare.")


def _is_nearby(path: Path) -> bool:
    """Whether it has a prepared file's name, and a launch would find it in another place."""
    return bool(elsewhere(path)) and path.name in {Path(each).name for each in _shipped_data()}


@functools.cache
def _shipped_data() -> set[str]:
    return {path for recipe in shipped_recipes() for path in (recipe.data.train, recipe.data.eval) if path}


def _import_obstacle(reward: str) -> str | None:
    module, _, function = reward.partition(":")
    if not (spec := _spec_of(module)):
        return f"there is no module {module}. Check the name, and install it or put its folder on PYTHONPATH."
    if not isinstance(spec.loader, SourceFileLoader):
        return None
    try:
        source = spec.loader.get_source(spec.loader.name) or ""
        names = symtable.symtable(source, spec.loader.path, "exec").get_identifiers()
    except (ImportError, SyntaxError, ValueError) as error:
        return f"{spec.origin} cannot be imported: {error}."
    if function in names or _DYNAMIC_NAMES.search(source):
        return None
    return f"{spec.origin} has no function {function}. {did_you_mean(function, names)}".strip()


def _spec_of(module: str) -> ModuleSpec | None:
    """`find_spec` alone would import the packages above the module, which can take many seconds."""
    top, *inner = module.split(".")
    try:
        spec = find_spec(top)
    except ValueError:  # A script that is running as __main__ has no spec.
        return ModuleSpec(module, None)
    for name in inner:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(name, list(folders)) if folders else None
    return spec
