"""Where slime and Megatron-LM are, and which version. We never download or change them."""

import hashlib
import os
from pathlib import Path

IMAGE_HOME = Path("/root")
WORKING_IMAGE = "slimerl/slime:v0.3.1"
REMEDY = f"Use the {WORKING_IMAGE} container, which our Dockerfile builds on."
# By `source_digest` of the slime package. Copies and images have no commit to ask for.
KNOWN_VERSIONS = {
    "9425d81da1b1bef7c1df15a562587bc206d5631729643791fa5a25950ab0eb19": "f655e13",
    "934307f8d2eb6b07d846f4e4c8dae3e6a9d2ca79c60cbdbe52d91576968f3d7f": "v0.3.1",
    "0b74de80017d11ff802837c6a02cc662697898e5be68da6d7bce1477bdda727f": "624b824",
}


def slime_home() -> Path:
    return _home("SLIME_HOME", "slime")


def megatron_home() -> Path:
    return _home("MEGATRON_HOME", "Megatron-LM")


def _home(variable: str, name: str) -> Path:
    """Apptainer runs the image with the user's own home folder."""
    if named := os.environ.get(variable):
        return Path(named).expanduser().absolute()
    own = Path.home() / name
    return IMAGE_HOME / name if not own.exists() and os.access(IMAGE_HOME / name, os.R_OK) else own


def checkout_problems() -> list[str]:
    problems = []
    if not _can_read(slime_home(), "slime/utils/arguments.py", "train.py"):
        problems.append(
            f"slime is not at {slime_home()}, or you cannot read it. Use the image that our Dockerfile builds on "
            f"{WORKING_IMAGE}, or set SLIME_HOME to a checkout of THUDM/slime v0.3.1."
        )
    if not _can_read(megatron_home(), "megatron/core", "megatron/training"):
        problems.append(
            f"Megatron-LM is not at {megatron_home()}, or you cannot read it. Use our image, "
            "or set MEGATRON_HOME to a checkout of NVIDIA/Megatron-LM 1dcf0dafa884 with slime's patch."
        )
    return problems


def _can_read(home: Path, *names: str) -> bool:
    return all(os.access(home / name, os.R_OK) for name in names)


def source_digest(folder: Path) -> str:
    """Version numbers stay the same from one commit to the next."""
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*.py")):
        if os.access(file, os.R_OK) and file.is_file():
            digest.update(hashlib.sha256(os.fsencode(file.relative_to(folder)) + file.read_bytes()).digest())
    return digest.hexdigest()


def slime_version() -> str | None:
    """None for one that has not been rehearsed."""
    return KNOWN_VERSIONS.get(source_digest(slime_home() / "slime"))


def describe_slime() -> str:
    if problems := checkout_problems():
        return " ".join(problems)
    return f"{slime_version() or 'An unknown version'} at {slime_home()}, with {megatron_home()}"
