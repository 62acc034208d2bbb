"""The variables that slime's processes get."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from rl_train_slime.engines import loopback
from rl_train_slime.engines.machine import RAY_ON_LOOPBACK, has_nvlink, own_addresses
from rl_train_slime.engines.slime.checkouts import megatron_home, slime_home
from rl_train_slime.engines.slime.layout import ADDRESS_VARIABLES, stays_on_loopback
from rl_train_slime.engines.variables import server_variables
from rl_train_slime.recipes import Recipe
from rl_train_slime.runs import RUN_DIR_VARIABLE

# SGLang refuses an engine whose GPUs have unequal free memory, as they do beside a reward model. slime sets the first
# name to true to allow that, but SGLang 0.5.15 copies its value to the second without inverting it.
UNEQUAL_MEMORY_ALLOWED = dict.fromkeys(
    ("SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"), "false"
)


def trainer_variables(recipe: Recipe) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1", RUN_DIR_VARIABLE: str(recipe.run_dir)}
    if recipe.gpus.nvls:
        env["NCCL_NVLS_ENABLE"] = str(int(has_nvlink()))
    if recipe.uses_reward_model and recipe.gpus.per_engine > 1:
        env |= UNEQUAL_MEMORY_ALLOWED
    paths = [recipe.env.get("PYTHONPATH"), str(megatron_home()), str(slime_home()), os.environ.get("PYTHONPATH")]
    if stays_on_loopback(recipe):
        env |= RAY_ON_LOOPBACK | loopback.TORCH_VARIABLES | dict.fromkeys(ADDRESS_VARIABLES, loopback.LOOPBACK)
        paths.insert(0, str(loopback.SITE))
    env |= server_variables(recipe) | _proxy_exemptions(recipe) | recipe.reward_variables
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def has_proxy(environment: Mapping[str, str]) -> bool:
    return any(name.lower() in ("http_proxy", "all_proxy") for name in environment)


def _proxy_exemptions(recipe: Recipe) -> dict[str, str]:
    """slime reaches its engines at this host's own address, and waits for ever if a proxy is in the way."""
    if not has_proxy(os.environ | recipe.env):
        return {}
    own, cluster = own_addresses(), urlsplit(recipe.ray.address or "").hostname
    hosts = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "localhost", "127.0.0.1", *own, cluster]
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(dict.fromkeys(filter(None, hosts))))
