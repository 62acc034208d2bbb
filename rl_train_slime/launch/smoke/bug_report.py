"""One file that tells somebody else what a smoke run ran on, and how it ended."""

import json
import os
import platform
import re
import resource
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from rl_train_slime.engines.machine import describe_gpus
from rl_train_slime.engines.plan import Plan
from rl_train_slime.engines.slime.checkouts import describe_slime
from rl_train_slime.files import write_text
from rl_train_slime.launch.diagnosis import last_lines
from rl_train_slime.launch.environments import DISTRIBUTION
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.secrets import masked
from rl_train_slime.rewards.cores import available_cores
from rl_train_slime.runs import RunDir

NAME = "smoke-report.txt"
LOG_LINES = 200
PACKAGES = (
    *("torch", "ray", "sglang", "sglang-router", "transformer-engine", "flash-attn", "nvidia-nccl-cu12"),
    *("transformers", "trl", "vllm", "numpy"),
)
LIST_PACKAGES = """
import contextlib, importlib.metadata, sys
for name in sys.argv[1:]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        print(name, importlib.metadata.version(name))
"""
URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+@")


def write_bug_report(run: RunDir, recipe: Recipe, verdict: str) -> Path:
    plan = Plan.model_validate_json(run.plan_file.read_bytes()) if run.plan_file.exists() else None
    sections = {
        "Verdict": verdict,
        "Versions": _versions(plan.argv[0] if plan else sys.executable),
        "Machine": _machine(),
        "Recipe": json.dumps(recipe.model_dump()),
        "Plan": plan.describe() if plan else "None was made.",
    }
    for log in (run.metrics_file, run.timeline_file, run.stop_file, *sorted(run.path.glob("*.log"))):
        if log.exists():
            sections[f"The end of {log.name}"] = "\n".join(last_lines(log, LOG_LINES))
    text = "\n".join(f"===== {title} =====\n{body}\n" for title, body in sections.items())
    # A proxy's address can hold a password.
    write_text(run.path / NAME, [URL_CREDENTIALS.sub("[secret]@", masked(text, os.environ))])
    return run.path / NAME


def _versions(python: str) -> str:
    """Of the packages that the trainer had, which may be in another environment than ours."""
    listing = subprocess.run([python, "-c", LIST_PACKAGES, *PACKAGES], capture_output=True, errors="replace")
    ours = [f"{DISTRIBUTION} {version(DISTRIBUTION)}", f"Python {platform.python_version()}"]
    return "\n".join([*ours, f"slime: {describe_slime()}", listing.stdout.strip()])


def _machine() -> str:
    limits = {"Open files": resource.RLIMIT_NOFILE, "Stack": resource.RLIMIT_STACK, "Locked": resource.RLIMIT_MEMLOCK}
    return "\n".join(
        [
            f"{platform.platform()}, {available_cores()} cores, {psutil.virtual_memory().total >> 30} GiB",
            *(f"{name} (soft, hard): {resource.getrlimit(limit)}" for name, limit in limits.items()),
            describe_gpus() or "No GPU",
        ]
    )
