"""Where a source's rows come from: files on this machine, or the hub through `datasets`."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_train_slime.data.earlier_outputs import left_out_of
from rl_train_slime.data.manifest import file_digest, revision_of
from rl_train_slime.data.prepare.winding_down import wind_down_at_exit
from rl_train_slime.data.reading import BadRow, Record, is_pipe, read_records
from rl_train_slime.data.reading.streams import explained, files_in, zip_around
from rl_train_slime.data.sources.source import Hub
from rl_train_slime.errors import UserError

_LOOKUP_SECONDS = 60


@dataclass(frozen=True)
class Origin:
    name: str
    records: Iterator[Record | BadRow]
    revision: str | None
    """The hub's commit, or a digest of the files."""
    licence: str | None = None
    may_wait: bool = False


def from_files(path: Path, columns: Iterable[str], outputs: Sequence[Path] = ()) -> Origin:
    if is_pipe(path):
        return Origin(str(path), read_records(path, columns), None, may_wait=True)
    with explained(str(path)):
        holder = path if path.exists() else zip_around(path) or path
    left_out = left_out_of(path, outputs)
    return _local(str(path), read_records(path, columns, outputs=left_out), holder, left_out)


def from_hub(hub: Hub, revision: str | None) -> Origin:
    """The repository may also be a folder that is laid out as one."""
    if Path(hub.repository).is_dir():
        if revision:
            raise UserError(f"{hub.repository} is a folder, which is read as it is. Leave --revision out.")
        return _local(hub.repository, _streamed(hub, None), Path(hub.repository))
    from huggingface_hub import HfApi

    with _explained_hub(hub):
        info = HfApi().dataset_info(hub.repository, revision=revision, timeout=_LOOKUP_SECONDS)
    stated = info.card_data.get("license") if info.card_data else None
    licence = ", ".join(stated) if isinstance(stated, list) else stated
    # Pinned, so that the manifest's revision is the one that was read, however long that takes.
    return Origin(hub.repository, _streamed(hub, info.sha), info.sha, licence)


def _local(name: str, records: Iterator[Record | BadRow], path: Path, outputs: Sequence[Path] = ()) -> Origin:
    with explained(str(path)):
        digests = [file_digest(file) for file in files_in(path, outputs=outputs)]
    return Origin(name, records, revision_of(digests, is_folder=path.is_dir()))


def _streamed(hub: Hub, commit: str | None) -> Iterator[Record]:
    wind_down_at_exit(records := _records_of(hub, commit))
    return records


def _records_of(hub: Hub, commit: str | None) -> Generator[Record, None, None]:
    with _explained_hub(hub):
        splits = _load(hub, commit)
        if absent := [name for name in hub.splits if name not in splits]:
            raise UserError(f"{hub.repository} has no split '{absent[0]}'. Give --split one of: {', '.join(splits)}.")
        for name in hub.splits or sorted(splits):
            for number, values in enumerate(splits[name], start=1):
                yield Record(values, f"{hub.repository}/{name}", f"row {number}")


def _load(hub: Hub, commit: str | None) -> Any:
    import datasets  # Slow to import.

    datasets.disable_progress_bars()
    if not hub.json_files:
        return datasets.load_dataset(hub.repository, hub.config, revision=commit, streaming=True)
    root = f"hf://datasets/{hub.repository}@{commit}" if commit else hub.repository
    files = {name: f"{root}/{name}.jsonl" for name in hub.splits}
    return datasets.load_dataset("json", data_files=files, streaming=True)


@contextlib.contextmanager
def _explained_hub(hub: Hub) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The errors of datasets, the hub's client and pyarrow share no base class.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        if Path(hub.repository).is_dir():
            raise UserError(f"{hub.repository} could not be read by datasets ({reason}). Try --from.") from None
        raise UserError(
            f"{hub.repository} could not be read from Hugging Face ({reason}). Check the name, the network and "
            "HF_TOKEN, or download its files and name them with --from."
        ) from None
