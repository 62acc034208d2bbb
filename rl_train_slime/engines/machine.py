"""What this machine has, found without importing torch."""

import contextlib
import os
import re
import socket
import subprocess

NVIDIA_SMI_SECONDS = 60


def gpu_count() -> int:
    installed = sum(line.startswith("GPU ") for line in _nvidia_smi("-L").splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return installed
    count = 0
    for device in (part.strip() for part in visible.split(",")):
        # CUDA ignores everything from the first entry that names no device.
        if not (device.startswith(("GPU-", "MIG-")) or (device.isdigit() and int(device) < installed)):
            break
        count += 1
    return min(count, installed)


def has_nvlink() -> bool:
    return re.search(r"\bNV\d+\b", _nvidia_smi("topo", "-m")) is not None


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _nvidia_smi(*arguments: str) -> str:
    try:
        result = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout if result.returncode == 0 else ""
