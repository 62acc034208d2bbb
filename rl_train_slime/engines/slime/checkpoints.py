"""Which Megatron checkpoints exist, and whether they are whole."""

from pathlib import Path

from rl_train_slime.errors import UserError
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

TRACKER = "latest_checkpointed_iteration.txt"


def converted_checkpoint(recipe: Recipe) -> Path | None:
    if recipe.model.converted is None:
        return None
    folder = Path(recipe.model.converted).expanduser().absolute()
    return folder if folder.exists() else None


def latest_iteration(root: Path) -> int | None:
    """The rollout that the tracker file names, or None for a release. Its folder must be whole."""
    try:
        name = (root / TRACKER).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        raise UserError(f"{root} is not a torch_dist checkpoint: it has no {TRACKER}.") from None
    iteration = int(name) if name.isdecimal() else None
    if iteration is None and name != "release":
        raise UserError(f"{root / TRACKER} should hold 'release' or a step, not {name[:40]!r}.")
    folder = root / (name if iteration is None else f"iter_{iteration:07d}")
    if not (folder / ".metadata").is_file() or not any(folder.glob("*.distcp")):
        raise UserError(f"The checkpoint {folder} is incomplete: it needs .metadata and its .distcp files.")
    return iteration


def saved_step(recipe: Recipe, run: RunDir) -> int:
    """How many steps the run's last checkpoint holds."""
    if not (run.checkpoints / TRACKER).exists():
        return 0
    iteration = latest_iteration(run.checkpoints)
    position = run.checkpoints / "rollout" / f"global_dataset_state_dict_{iteration}.pt"
    if iteration is None or not position.is_file():
        raise UserError(
            f"The last checkpoint has no {position}, so slime would go through the data from its start again. "
            f"Write an earlier saved iteration into {run.checkpoints / TRACKER}, or choose another run.dir."
        )
    return iteration + 1
