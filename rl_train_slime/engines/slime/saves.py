"""The checkpoints that slime saves during a run."""

from pathlib import Path

from rl_train_slime.checkpoints.locations import METADATA, TRACKER
from rl_train_slime.engines.saves import Save, ending_of, last_whole, missing, numbered_folders, torn_archive
from rl_train_slime.errors import UserError
from rl_train_slime.files import write_text
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

END_OF_PICKLE = b"."


def has_critic(recipe: Recipe) -> bool:
    return recipe.train.algorithm == "ppo"


def critic_folder(checkpoints: Path) -> Path:
    return checkpoints / "critic"


class MegatronSave(Save):
    """Megatron writes the tensors, their metadata and the tracker, and then slime its position in the data."""

    @property
    def position(self) -> Path:
        return self.folder.parent / "rollout" / f"global_dataset_state_dict_{self.step - 1}.pt"

    @property
    def paths(self) -> list[Path]:
        return [self.folder, self.position]

    def flaw(self) -> str | None:
        return self._flaw_in_models() or missing([self.position]) or torn_archive([self.position])

    def _flaw_in_models(self) -> str | None:
        return _model_flaw(self.folder, self.step)


class SaveWithCritic(MegatronSave):
    """slime takes the step from the critic and never compares it with the policy's, so the two count as one."""

    @property
    def critic(self) -> Path:
        return critic_folder(self.folder.parent) / self.folder.name

    @property
    def paths(self) -> list[Path]:
        # Saves are found by the policy's folder, so a removal that stops halfway must not leave the critic's alone.
        return [self.critic, *super().paths]

    def _flaw_in_models(self) -> str | None:
        if flaw := super()._flaw_in_models():
            return flaw
        flaw = _model_flaw(self.critic, self.step)
        return flaw and f"the critic's {flaw}"


def _model_flaw(folder: Path, step: int) -> str | None:
    absent = missing([folder / METADATA, folder / "metadata.json"])
    return absent or _untracked(folder, step) or torn_archive(folder.glob("*.pt")) or _torn_tensors(folder)


def _untracked(folder: Path, step: int) -> str | None:
    tracker = folder.parent / TRACKER
    named = tracker.read_bytes().strip() if tracker.exists() else b""
    # An empty one says nothing, since Megatron does not replace it atomically.
    return f"{TRACKER} names an earlier one" if named.isdigit() and int(named) < step - 1 else None


def _torn_tensors(folder: Path) -> str | None:
    from rl_train_slime.checkpoints.dist_metadata import read_metadata  # numpy would slow every other plan.

    try:
        sizes = read_metadata(folder).file_sizes
    except UserError:
        # Metadata that is whole but new to us is for Megatron to judge. It must not cost a run its checkpoints.
        return None if ending_of(folder / METADATA, 1) == END_OF_PICKLE else f"{METADATA} is cut short"
    short = (f"{file.name} is cut short" for file, size in sizes.items() if file.stat().st_size < size)
    return missing(file for file, size in sizes.items() if size) or next(short, None)


def saves(recipe: Recipe, run: RunDir) -> list[Save]:
    kind = SaveWithCritic if has_critic(recipe) else MegatronSave
    return [kind(iteration + 1, folder) for iteration, folder in numbered_folders(run.checkpoints, "iter_")]


def saved_step(recipe: Recipe) -> int:
    save = last_whole(saves(recipe, RunDir(recipe.run_dir)))
    return save.step if save else 0


def track(run: RunDir, step: int) -> None:
    """Megatron loads whichever checkpoint the tracker names."""
    for root in filter(Path.is_dir, (run.checkpoints, critic_folder(run.checkpoints))):
        if step:
            write_text(root / TRACKER, [str(step - 1)])
        else:
            (root / TRACKER).unlink(missing_ok=True)
