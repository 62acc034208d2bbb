"""The checkpoints that slime saves during a run."""

from pathlib import Path

from rl_train_slime.checkpoints.locations import METADATA, TRACKER
from rl_train_slime.engines.saves import Save, ending_of, last_whole, missing, numbered_folders, torn_archive
from rl_train_slime.errors import UserError
from rl_train_slime.files import write_text
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

END_OF_PICKLE = b"."


class MegatronSave(Save):
    """Megatron writes the tensors, their metadata and the tracker, and then slime its position in the data."""

    @property
    def position(self) -> Path:
        return self.folder.parent / "rollout" / f"global_dataset_state_dict_{self.step - 1}.pt"

    @property
    def paths(self) -> list[Path]:
        return [self.folder, self.position]

    def flaw(self) -> str | None:
        needed = [self.folder / METADATA, self.folder / "metadata.json", self.position]
        archives = [self.position, *self.folder.glob("*.pt")]
        return missing(needed) or self._untracked() or torn_archive(archives) or self._torn_tensors()

    def _untracked(self) -> str | None:
        tracker = self.folder.parent / TRACKER
        named = tracker.read_bytes().strip() if tracker.exists() else b""
        # An empty one says nothing, since Megatron does not replace it atomically.
        return f"{TRACKER} names an earlier one" if named.isdigit() and int(named) < self.step - 1 else None

    def _torn_tensors(self) -> str | None:
        from rl_train_slime.checkpoints.dist_metadata import read_metadata  # numpy would slow every other plan.

        try:
            sizes = read_metadata(self.folder).file_sizes
        except UserError:
            # Metadata that is whole but new to us is for Megatron to judge. It must not cost a run its checkpoints.
            return None if ending_of(self.folder / METADATA, 1) == END_OF_PICKLE else f"{METADATA} is cut short"
        short = (f"{file.name} is cut short" for file, size in sizes.items() if file.stat().st_size < size)
        return missing(file for file, size in sizes.items() if size) or next(short, None)


def saves(recipe: Recipe, run: RunDir) -> list[Save]:
    return [MegatronSave(iteration + 1, folder) for iteration, folder in numbered_folders(run.checkpoints, "iter_")]


def saved_step(recipe: Recipe) -> int:
    save = last_whole(saves(recipe, RunDir(recipe.run_dir)))
    return save.step if save else 0


def track(run: RunDir, step: int) -> None:
    """Megatron loads whichever checkpoint the tracker names."""
    if step:
        write_text(run.checkpoints / TRACKER, [str(step - 1)])
    else:
        (run.checkpoints / TRACKER).unlink(missing_ok=True)
