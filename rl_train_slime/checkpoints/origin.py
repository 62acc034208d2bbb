"""The record of what a checkpoint was converted from."""

from dataclasses import asdict, dataclass
from pathlib import Path

from rl_train_slime.errors import UserError
from rl_train_slime.files import write_json
from rl_train_slime.models.source import ModelSource, read_json

FILE = "converted_from.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Origin:
    hub_id: str | None
    revision: str | None
    folder: str

    @classmethod
    def of(cls, model: ModelSource) -> "Origin":
        if not model.on_hub:
            return cls(None, None, model.location)
        return cls(model.name, Path(model.location).name, model.location)  # The cache names a folder by its commit.

    def __str__(self) -> str:
        return f"{self.hub_id} (revision {self.revision})" if self.hub_id else self.folder


def write_origin(root: Path, model: ModelSource) -> None:
    write_json(root / FILE, {"format_version": FORMAT_VERSION, **asdict(Origin.of(model)), "config": model.config})


def read_origin(root: Path) -> Origin | None:
    """None for a checkpoint that something else wrote."""
    if not (root / FILE).exists():
        return None
    stored = read_json(root / FILE)
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{root / FILE} has format {version}, which needs a newer rl-train. Upgrade it.")
    match stored:
        case {"format_version": 1, "hub_id": str() | None, "revision": str() | None, "folder": str()}:
            return Origin(stored["hub_id"], stored["revision"], stored["folder"])
    raise UserError(f"{root / FILE} is damaged.")
