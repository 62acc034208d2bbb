"""Asks a reward server that is already running which model it has, so that the run can record it."""

import contextlib
import time

import httpx

from rl_train_slime.errors import UserError
from rl_train_slime.launch import reward_server
from rl_train_slime.models.reward_model import DEFAULT_PATH, PATH_VARIABLE
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.loader import replace
from rl_train_slime.rewards.addresses import bearer_token, coderm_urls

HEALTH_SECONDS = 5
LOADING_SECONDS = 900
POLL_SECONDS = 1


def with_served_model(recipe: Recipe) -> Recipe:
    """A model that the user named stands, since another host's paths cannot be compared with ours."""
    if not recipe.uses_reward_model or reward_server.is_ours_to_start(recipe):
        return recipe
    environment = reward_server.environment_of(recipe)
    models = {url: model for url in coderm_urls(environment) if (model := _model_at(url, bearer_token(environment)))}
    for url, model in models.items():
        print(f"The reward server at {url} has the model {model!r}.", flush=True)
    if len(set(models.values())) > 1:
        print("Warning: unless those are copies of one model, an answer's reward depends on its server.", flush=True)
    served, named = next(iter(models.values()), None), recipe.model.reward
    if served and named and served != named and (port := reward_server.local_port(recipe)):
        raise UserError(
            f"The reward server that is running on port {port} has {served!r}, but {PATH_VARIABLE} or model.reward "
            f"names {named!r}. Stop that server, or set CODERM_URL=http://localhost:PORT with a free port."
        )
    if named or not served:
        return recipe
    if served != DEFAULT_PATH:
        print(f"Warning: that is not {DEFAULT_PATH}. If you mean it, name it in {PATH_VARIABLE}.", flush=True)
    return replace(recipe, {"model.reward": served})


def _model_at(url: str, token: str) -> str | None:
    """None if it does not say, as CodeRM-NT's own server does not. Whether it works is another check's concern."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with (
        contextlib.suppress(httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError),
        httpx.Client(headers=headers, timeout=HEALTH_SECONDS, trust_env=False) as client,
    ):
        deadline, has_waited = time.monotonic() + LOADING_SECONDS, False
        while (reply := client.get(f"{url}/health")).status_code == 503 and "Retry-After" in reply.headers:
            if not has_waited:
                print(f"Waiting for the reward server at {url} to finish loading...", flush=True)
            if time.monotonic() > deadline:
                return None
            has_waited = True
            time.sleep(POLL_SECONDS)
        return str(reply.json()["model"])
    return None
