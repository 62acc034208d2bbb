"""One W&B run for all of a run's launches."""

import os
import secrets

from rl_train_slime.files import write_text
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir


def wandb_variables(run: RunDir, recipe: Recipe, *, same_run: bool) -> dict[str, str]:
    """The id is random, since W&B never takes back one that a deleted run had."""
    if not same_run:
        run.wandb_id_file.unlink(missing_ok=True)
    given = os.environ | recipe.env
    if not (given.get("WANDB_API_KEY") or recipe.slime.get("use-wandb")):
        return {}
    stored = run.wandb_id_file.read_text(encoding="utf-8").strip() if run.wandb_id_file.exists() else ""
    name = given.get("WANDB_RUN_ID") or stored or secrets.token_hex(8)
    write_text(run.wandb_id_file, [name, "\n"])
    return {"WANDB_RUN_ID": name, "WANDB_RESUME": given.get("WANDB_RESUME", "allow")}
