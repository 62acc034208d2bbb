"""Find the saved step that a path stands for."""

from pathlib import Path

from rl_train_slime.errors import UserError
from rl_train_slime.runs import RunDir

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
METADATA = ".metadata"
ADAPTER_CONFIG = "adapter_config.json"
# As TRL names them. The ES engine does the same.
SAVE_PREFIX, STATE_FILE = "checkpoint-", "trainer_state.json"


def latest_iteration(root: Path) -> int | None:
    """The rollout that the tracker file names, or None for a release. Its folder must be whole."""
    try:
        name = (root / TRACKER).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        near = [folder for folder in (root.parent, RunDir(root).checkpoints) if (folder / TRACKER).exists()]
        hint = f" Did you mean {near[0]}?" if near else ""
        raise UserError(f"{root} is not a torch_dist checkpoint: it has no {TRACKER}.{hint}") from None
    iteration = int(name) if name.isdecimal() and len(name) < 20 else None
    if iteration is None and name != RELEASE:
        raise UserError(f"{root / TRACKER} should hold 'release' or a step, not {name[:40]!r}.")
    _require_whole(step_folder(root, iteration))
    return iteration


def step_folder(root: Path, iteration: int | None) -> Path:
    return root / (RELEASE if iteration is None else f"iter_{iteration:07d}")


def _require_whole(folder: Path) -> Path:
    if not (folder / METADATA).is_file() or not any(folder.glob("*.distcp")):
        raise UserError(f"The checkpoint {folder} is incomplete: it needs .metadata and its .distcp files.")
    return folder


def latest_local_save(root: Path) -> int:
    """The number of the local or ES engine's last whole checkpoint. Its trainer's state is the last file written."""
    states = root.glob(f"{SAVE_PREFIX}*/{STATE_FILE}")
    numbers = [state.parent.name.removeprefix(SAVE_PREFIX) for state in states if state.stat().st_size]
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def saved_weights(path: Path) -> Path:
    """One step's folder, of any engine, given that folder, a checkpoint root or a run directory."""
    if not path.is_dir():
        raise UserError(f"--input-dir {path} is not a folder.")
    run = RunDir(path)
    root = run.checkpoints if run.recipe_file.exists() or run.checkpoints.is_dir() else path
    if (root / TRACKER).exists():
        return step_folder(root, latest_iteration(root))
    step = latest_local_save(root)
    # A run that was extended and has not finished again still holds its earlier final model.
    if root != path and run.model.is_dir() and (run.summary_file.exists() or not step):
        return run.model
    if step:
        return root / f"{SAVE_PREFIX}{step}"
    if (path / METADATA).exists() or any(path.glob("*.distcp")):
        return _require_whole(path)
    if (path / ADAPTER_CONFIG).exists() or (path / "config.json").exists():
        return path
    raise UserError(
        f"{root} holds no finished checkpoint: it has no {TRACKER}, {METADATA} or saved model. "
        "--input-dir takes a run directory, its checkpoints folder, or one step's folder."
    )
