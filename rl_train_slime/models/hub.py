"""Download a model's files into the Hugging Face cache."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

LOOKUP_SECONDS = 60
PARALLEL_DOWNLOADS = 8
# transformers' Trainer leaves these beside a model. Nothing loads them, and a mirror may not keep them.
TRAINING_LOGS = ["*_results.json", "trainer_state.json"]
WEIGHTS = ["*.safetensors", "*.bin"]


def download_files(name: str, patterns: list[str]) -> Path:
    """The folder with config.json and the files that match, all of one commit.

    snapshot_download needs the repository's tree, which a mirror may not list. It then fails, or returns without a
    word whatever part is cached. The model's own record names the same files.
    """
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download

    try:
        record = HfApi().model_info(name, timeout=LOOKUP_SECONDS)
    except Exception:  # Offline or refused. This finds a cached copy, or raises the cause.
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=TRAINING_LOGS))
    # Asking by branch tells the cache which commit main is, so that the model is found offline later.
    folder = Path(hf_hub_download(name, "config.json")).parent
    files = [file.rfilename for file in record.siblings or []]
    wanted = [file for file in files if _matches(file, patterns) and not _matches(file, TRAINING_LOGS)]
    weights = [file for file in wanted if _matches(file, WEIGHTS)]
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        # Weights come last: a copy that has them counts as whole, even without its chat template or stop tokens.
        for batch in ([file for file in wanted if file not in weights], weights):
            list(pool.map(lambda file: hf_hub_download(name, file, revision=folder.name), batch))
    return folder


def _matches(file: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)
