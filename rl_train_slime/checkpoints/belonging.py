"""Is a torch_dist checkpoint whole, and is it this model's? slime would train on one that is neither."""

from pathlib import Path

from rl_train_slime.checkpoints.blocks import Block
from rl_train_slime.checkpoints.comparison import is_alike
from rl_train_slime.checkpoints.dist_reader import DistCheckpoint, DistWeights
from rl_train_slime.checkpoints.dist_writer import BACKENDS_FILE
from rl_train_slime.checkpoints.hugging_face import Safetensors
from rl_train_slime.checkpoints.layout import extra_state_keys
from rl_train_slime.checkpoints.locations import latest_iteration, step_folder
from rl_train_slime.checkpoints.origin import Origin, read_origin
from rl_train_slime.errors import UserError, some_of
from rl_train_slime.models.architecture import Architecture
from rl_train_slime.models.source import ModelSource, read_json


def require_checkpoint_of(root: Path, model: ModelSource, architecture: Architecture) -> None:
    iteration, origin = latest_iteration(root), read_origin(root)
    try:
        checkpoint = DistCheckpoint(step_folder(root, iteration))
        # slime's converter stores whatever flags were typed, which without training leave no mark on the weights.
        same_settings = iteration is not None or origin is not None
        weights = DistWeights(checkpoint, architecture, model.name, same_settings=same_settings)
        _require_extras(checkpoint, architecture)
        samples = list(weights.samples())  # Which also shows that each of these chunks can be opened.
        if iteration is None:  # A run's checkpoint has other weights than any model.
            _require_same_weights(root, weights, samples, origin, model)
    except UserError as error:
        raise UserError(f"{error}\nIt was converted from {origin}." if origin else str(error)) from None


def _require_extras(checkpoint: DistCheckpoint, architecture: Architecture) -> None:
    needed = extra_state_keys(architecture, with_norms=False)
    missing = [key for key in needed if key not in checkpoint.metadata.objects]
    backends = checkpoint.folder / BACKENDS_FILE
    if not backends.exists() or read_json(backends).get("sharded_backend") != "torch_dist":
        missing.append(f"a {BACKENDS_FILE} that names torch_dist")
    if missing:
        raise UserError(f"The checkpoint {checkpoint.folder} is incomplete: it lacks {some_of(missing)}.")


def _require_same_weights(
    root: Path, weights: DistWeights, samples: list[Block], origin: Origin | None, model: ModelSource
) -> None:
    """Names are the last resort: a folder can be moved or overwritten, and two fine-tunes have the same config."""
    other_model = f"The checkpoint {root} belongs to another model than {model.name}"
    if not model.missing_weights():
        files = Safetensors.of(model)
        if unlike := [each.name for each in samples if not is_alike(each, weights.tensors[each.name], files)]:
            raise UserError(f"{other_model}: they differ in {some_of(unlike)}.")
    elif origin and origin.hub_id and model.on_hub and _without_owner(origin.hub_id) != _without_owner(model.name):
        raise UserError(f"{other_model}.")


def _without_owner(hub_id: str) -> str:
    """Owners are renamed, as THUDM was to zai-org, and mirror each other's models."""
    return hub_id.rpartition("/")[2].lower()
