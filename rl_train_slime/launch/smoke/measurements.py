"""The memory and the pace of a smoke run, and what they mean for the whole run."""

import math
import os
import shutil
import threading
import time
from statistics import fmean
from typing import Self

import psutil

from rl_train_slime.checkpoints.mending import find_usable_model
from rl_train_slime.engines.machine import gpu_memory_used, visible_gpus
from rl_train_slime.errors import UserError
from rl_train_slime.files import folder_bytes, nearest_existing
from rl_train_slime.launch.disk_checks import checkpoints_on_disk
from rl_train_slime.launch.engine_table import engine_of
from rl_train_slime.launch.launcher import Launch
from rl_train_slime.launch.machine_checks import GB, parameter_count
from rl_train_slime.launch.monitor import step_seconds
from rl_train_slime.progress import duration
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RunDir

GIB = 1 << 30
SAMPLE_SECONDS = 1
FREEING_SECONDS = 60
LEFT_OVER_BYTES = 2 * GIB


class MemoryWatch:
    """Samples this machine's memory. torch keeps what it has once allocated, so few peaks fall between samples."""

    def __init__(self, *, uses_gpus: bool) -> None:
        self._gpus = visible_gpus(os.environ) if uses_gpus else []
        self._at_start = self._gpu_memory()
        self._peaks, self._host_peak = dict(self._at_start), 0
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._sampler.join()

    def _gpu_memory(self) -> dict[str, tuple[int, int]]:
        everyone = gpu_memory_used() if self._gpus else {}
        return {gpu: sizes for gpu, sizes in everyone.items() if gpu in self._gpus} or everyone  # Ours may be UUIDs.

    def sample(self) -> None:
        host = psutil.virtual_memory()
        self._host_peak = max(self._host_peak, host.total - host.available)
        for gpu, sizes in self._gpu_memory().items():
            self._peaks[gpu] = max(sizes, self._peaks.get(gpu, sizes))

    def _keep_sampling(self) -> None:
        self.sample()
        while not self._ended.wait(SAMPLE_SECONDS):
            self.sample()

    def require_freed(self, used: int) -> str:
        """A restart needs the memory that the last launch had, on the first `used` GPUs."""
        deadline = time.monotonic() + FREEING_SECONDS
        while held := self._held_gpus(used):
            if time.monotonic() > deadline:
                raise UserError(f"GPU {', '.join(held)} still had memory in use {FREEING_SECONDS} s after the stop.")
            time.sleep(SAMPLE_SECONDS)
        return "The first launch ended after its save" + (", and freed its GPU memory." if self._at_start else ".")

    def _held_gpus(self, used: int) -> list[str]:
        now = self._gpu_memory()
        ours = list(self._at_start.items())[:used]
        return [gpu for gpu, (was, _) in ours if gpu in now and now[gpu][0] > was + LEFT_OVER_BYTES]

    def describe(self) -> list[str]:
        peaks = {f"GPU {gpu}": sizes for gpu, sizes in self._peaks.items()}
        peaks["host"] = self._host_peak, psutil.virtual_memory().total
        lines = [f"  {name:10}{used / GIB:5.1f} of {total / GIB:.1f} GiB" for name, (used, total) in peaks.items()]
        return ["Peak memory on this machine" + (":" if self._peaks else ", where no GPU was measured:"), *lines]


def describe_pace(full: Recipe, launch: Launch, held_out_rows: int, checkpoint_bytes: int) -> list[str]:
    run = RunDir(launch.recipe.run_dir)
    row = run.metrics()[1]  # The one step that follows neither a start-up nor a save.
    step, rollout = step_seconds(row), row.get("rollout_seconds") or 0
    evaluations = math.ceil(full.steps / full.eval_every) + 1 if full.data.eval else 0
    # The few rows that were evaluated say little of many. Batches of a step's size are an upper bound.
    batches = math.ceil(held_out_rows * full.eval.samples / full.answers_per_step)
    saves = math.ceil(full.steps / full.save_every)
    parts = {
        "start-up": run.seconds_in("starting", "loading")[0],
        f"{full.steps} steps": full.steps * step,
        f"{saves} saves": saves * fmean(run.seconds_in("saving")),
        f"{evaluations} evaluations, at most": evaluations * batches * rollout,
    }
    lines = [
        f"A step takes {step:.1f} s: {rollout:.1f} s to generate and grade, and {row.get('train_seconds') or 0:.1f} s "
        "to train.",
        f"Projected time of the whole run, an estimate from that one step: {sum(parts.values()) / 3600:.1f} hours.",
        "  " + "; ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items()),
    ]
    if launch.recipe.is_rehearsal:
        lines.append("  That is the rehearsal's pace, and says nothing of the real model's on GPUs.")
    if launch.recipe.is_rehearsal or not checkpoint_bytes:
        checkpoint_bytes = parameter_count(find_usable_model(full.model.path)) * engine_of(full).checkpoint_bytes(full)
    return [*lines, _describe_disk(full, run, checkpoint_bytes)]


def _describe_disk(full: Recipe, smoke: RunDir, checkpoint_bytes: int) -> str:
    count, folder = checkpoints_on_disk(full), nearest_existing(full.run_dir)
    needed, free = count * checkpoint_bytes, shutil.disk_usage(folder).free + folder_bytes(smoke.path)
    return (
        f"Projected disk: {needed / GB:.0f} GB, for {count} checkpoint(s) of {checkpoint_bytes / GB:.3g} GB. {folder} "
        f"has {free / GB:.0f} GB free without the smoke run{', which is too little' if needed > free else ''}."
    )
