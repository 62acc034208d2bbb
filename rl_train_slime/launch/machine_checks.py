"""Does this machine, or the cluster to join, have what the run needs?"""

import contextlib
import os
import re

import httpx
import psutil

from rl_train_slime.engines.machine import gpu_count, is_free
from rl_train_slime.errors import UserError
from rl_train_slime.launch.ray_token import TOKEN_VARIABLE, users_token
from rl_train_slime.models.architecture import read_architecture
from rl_train_slime.models.source import ModelSource
from rl_train_slime.recipes import Recipe

GB = 10**9
LOCAL_TRAINING_BYTES = 16
FROZEN_BYTES = 4
BF16_BYTES = 2
CLUSTER_SECONDS = 20
WITHOUT_GPUS = (
    "Add --rehearse to try this launch on the CPU, or run `bash scripts/quickstart.sh` to train a small model."
)


def gpu_problems(recipe: Recipe) -> list[str]:
    if recipe.engine == "local":
        if recipe.local.device == "cuda" and (found := gpu_count()) < recipe.gpus.train:
            return [f"local.device=cuda needs {recipe.gpus.train} GPU(s) (gpus.train), and this machine has {found}."]
        return []
    if not recipe.ray.address and re.search("GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "")):
        return ["slime needs CUDA_VISIBLE_DEVICES to list GPUs by number, not by UUID."]
    place = f"the Ray cluster at {recipe.ray.address}" if recipe.ray.address else "this machine"
    found = _cluster_gpus(recipe.ray.address) if recipe.ray.address else gpu_count()
    if found >= recipe.gpus.total:
        return []
    remedy = "Change the gpus and parallel keys to fit." if found else WITHOUT_GPUS
    return [f"The recipe needs {recipe.gpus.total} GPUs, and {place} has {found or 'none'}. {remedy}"]


def _cluster_gpus(address: str) -> int:
    token = users_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with httpx.Client(timeout=CLUSTER_SECONDS, headers=headers, trust_env=False) as client:
            reply = client.get(f"{address.rstrip('/')}/api/v0/nodes", params={"limit": 10_000})
        if reply.status_code in (401, 403):
            raise UserError(f"The Ray cluster at {address} refuses us. Export its token as {TOKEN_VARIABLE}.")
        nodes = reply.raise_for_status().json()["data"]["result"]["result"]
        return int(sum(node["resources_total"].get("GPU", 0) for node in nodes if node["state"] == "ALIVE"))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"No Ray dashboard answers at ray.address {address} ({reason}).") from None


def port_problems(recipe: Recipe) -> list[str]:
    if recipe.engine == "local" or recipe.ray.address:
        return []
    if recipe.ray.port == recipe.ray.dashboard_port:
        return ["ray.port and ray.dashboard_port must differ."]
    return [
        f"Port {port} is in use. Set {key} to a free one, or join the cluster that holds it with ray.address."
        for key, port in (("ray.port", recipe.ray.port), ("ray.dashboard_port", recipe.ray.dashboard_port))
        if not is_free(port)
    ]


def parameter_count(model: ModelSource) -> int:
    """An estimate, or 0 for a family that we cannot size before its weights are here."""
    with contextlib.suppress(UserError):
        return read_architecture(model.config, model.name).parameters
    weights = model.folder.glob("*.safetensors") if model.folder else ()
    return sum(file.stat().st_size for file in weights if file.exists()) // BF16_BYTES


def local_training_bytes(recipe: Recipe, model: ModelSource) -> int:
    return parameter_count(model) * (FROZEN_BYTES if recipe.local.lora_rank else LOCAL_TRAINING_BYTES)


def memory_problems(recipe: Recipe, model: ModelSource) -> list[str]:
    """For the local engine on a CPU, where the kernel would otherwise end the run without a word."""
    needed = local_training_bytes(recipe, model)
    if needed <= (memory := psutil.virtual_memory().total):
        return []
    return [
        f"Training {model.name} on the CPU takes at least {needed / GB:.0f} GB of memory, and this machine has "
        f"{memory / GB:.0f} GB. Choose a smaller model.path, or set local.lora_rank."
    ]
