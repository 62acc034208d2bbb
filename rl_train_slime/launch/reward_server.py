"""Whether a launch starts the reward model's server, where, and with what command."""

import os
from urllib.parse import urlsplit

from rl_train_slime.engines.machine import is_free, is_loopback, own_addresses, visible_gpus
from rl_train_slime.engines.plan import Plan, Service
from rl_train_slime.errors import UserError, noted_in
from rl_train_slime.launch.engine_table import engine_of
from rl_train_slime.launch.two_nodes import HEAD_ADDRESS
from rl_train_slime.models.reward_model import DEFAULT_PATH, PATH_VARIABLE, find_reward_model
from rl_train_slime.models.source import ModelSource
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards.addresses import TOKEN_VARIABLE, bearer_token, coderm_urls, exec_urls, judge_url
from rl_train_slime.rewards.catalogue import JUDGED_REWARD

NAME = "coderm"
EVERY_ADDRESS = "0.0.0.0"


def environment_of(recipe: Recipe) -> dict[str, str]:
    return os.environ | recipe.reward_variables


def local_port(recipe: Recipe) -> int | None:
    """The port of the run's one server, if that is to be on this machine."""
    if not recipe.uses_reward_model:
        return None
    first, *others = map(urlsplit, coderm_urls(environment_of(recipe)))
    here = ("localhost", "127.0.0.1", *own_addresses(), *[HEAD_ADDRESS] * recipe.is_rehearsal)
    is_local = first.scheme == "http" and first.hostname in here and not first.path
    return first.port if is_local and not others else None


def _faces_network(recipe: Recipe) -> bool:
    return not is_loopback(urlsplit(coderm_urls(environment_of(recipe))[0]).hostname or "")


def is_ours_to_start(recipe: Recipe) -> bool:
    port = local_port(recipe)
    return port is not None and is_free(port, EVERY_ADDRESS if _faces_network(recipe) else "127.0.0.1")


def model_of(recipe: Recipe) -> ModelSource:
    return find_reward_model(recipe.model.reward or DEFAULT_PATH, f"model.reward (or {PATH_VARIABLE})")


def gpu_of(recipe: Recipe) -> int | None:
    """Its number among the visible GPUs. None is the CPU."""
    engine, count = engine_of(recipe), len(visible_gpus(environment_of(recipe)))
    on_cpu = not engine.needs_gpus and (recipe.local.device == "cpu" or not count)
    if on_cpu or recipe.gpus.reward == "cpu":
        return None
    if recipe.gpus.reward is None:
        return max(count, engine.gpus_per_node(recipe) if engine.needs_gpus else 1) - 1
    return recipe.gpus.reward


def problems(recipe: Recipe) -> list[str]:
    """Those that need no hardware to find."""
    found: list[str] = []
    with noted_in(found):
        exec_urls(environment_of(recipe))
        if JUDGED_REWARD in recipe.reward_parts:
            judge_url(environment_of(recipe))
    with noted_in(found):
        if is_ours_to_start(recipe):
            if recipe.ray.address and not _faces_network(recipe):
                raise UserError(
                    "With ray.address any node may ask for rewards, so a server on loopback will not do. Take this "
                    "machine's IP address, and name it in CODERM_URL=http://ADDRESS:8100: the launcher then starts "
                    "the server there. Or name one that is running."
                )
            if _faces_network(recipe) and not bearer_token(os.environ):
                raise UserError(
                    f"CODERM_URL asks for a reward server that faces the network, which needs a token. Export "
                    f"{TOKEN_VARIABLE} with the same value here and on any other node."
                )
            model_of(recipe)
    return found


def with_server(plan: Plan, recipe: Recipe) -> Plan:
    if not recipe.uses_reward_model:
        return plan
    if not is_ours_to_start(recipe):
        urls = ", ".join(coderm_urls(environment_of(recipe)))
        note = f"Expects a running reward server at {urls}, and neither starts, restarts nor stops it."
        return plan.model_copy(update={"notes": [*plan.notes, note]})
    port, gpu, model = local_port(recipe), gpu_of(recipe), model_of(recipe)
    host = ["--host", EVERY_ADDRESS] * _faces_network(recipe)
    service = Service(
        name=NAME,
        argv=[plan.argv[0], "-P", "-m", "rl_train_slime", "serve", "coderm", "--port", str(port), *host],
        ready_url=f"http://127.0.0.1:{port}/health",
        env={
            PATH_VARIABLE: model.name,
            "REWARD_MODEL_DEVICE": "cpu" if gpu is None else "cuda",
            "CUDA_VISIBLE_DEVICES": "" if gpu is None else cuda_name(recipe, gpu),
        },
        restart=True,
    )
    note = f"Starts the reward model {model.name} on {'the CPU' if gpu is None else f'GPU {gpu}'}."
    return plan.model_copy(update={"services": [*plan.services, service], "notes": [*plan.notes, note]})


def cuda_name(recipe: Recipe, gpu: int) -> str:
    """A dry run may be on a machine without that GPU."""
    visible = visible_gpus(environment_of(recipe))
    return visible[gpu] if gpu < len(visible) else str(gpu)
