"""The rewards by name, and where each one runs."""

import contextlib
import os
from collections.abc import Callable, Mapping

from rl_train_slime.errors import UserError, did_you_mean
from rl_train_slime.rewards.addresses import bearer_token, exec_urls
from rl_train_slime.rewards.answers import ANSWER_REWARDS
from rl_train_slime.rewards.contract import Reward, Scorer
from rl_train_slime.rewards.mix import is_mix, parts_of
from rl_train_slime.rewards.own_function import OwnFunction
from rl_train_slime.rewards.tagged_code import AceCode, CoderOne
from rl_train_slime.rewards.threaded import Threaded
from rl_train_slime.rewards.unit_tests import KodCode, OpenCodeInstruct, Stdio
from rl_train_slime.rewards.weighted import Weighted
from rl_train_slime.sandbox import Limits

TEST_REWARDS: dict[str, Callable[[Limits], Reward]] = {
    "kodcode": KodCode,
    "oci": OpenCodeInstruct,
    "stdio": Stdio,
    "acecode": AceCode,
    "coder1": CoderOne,
}
"""These always run on this machine, whatever EXEC_URL says."""
MODEL_REWARD = "coderm"
RULE_REWARDS = TEST_REWARDS | ANSWER_REWARDS
"""Those that need no model to tell whether an answer is right."""
_NAMES = (*RULE_REWARDS, MODEL_REWARD)


def check_name(name: str) -> None:
    """Raise UserError unless `name` is a reward, has the form `module:function`, or is a mix of those.

    Imports nothing.
    """
    for part in parts_of(name):
        module, _, function = part.partition(":")
        if part not in _NAMES and not all(word.isidentifier() for word in (*module.split("."), function)):
            within = "" if part == name else f", which '{name}' has as a part"
            raise UserError(
                f"There is no reward '{part}'{within}. {did_you_mean(part, _NAMES)} The choices are "
                f"{', '.join(_NAMES)}, your own as module:function, or a sum such as kodcode+0.5*coderm."
            )


def check_ready(name: str, limits: Limits, environment: Mapping[str, str] = os.environ) -> None:
    """Raise UserError if this reward cannot work here, with the servers that `environment` names."""
    check_name(name)
    with contextlib.closing(make_scorer(name, limits, environment, dict.fromkeys(parts_of(name), 1))) as scorer:
        scorer.check_ready()


def is_remote(part: str, environment: Mapping[str, str]) -> bool:
    return part == MODEL_REWARD or (part in TEST_REWARDS and bool(exec_urls(environment)))


def make_scorer(
    name: str,
    limits: Limits,
    environment: Mapping[str, str],
    workers: Mapping[str, int],
    require_thinking: bool = False,
    outage_seconds: float | None = None,
) -> Scorer:
    """For a name that has been checked. `workers` has a number for each part."""
    weights = parts_of(name)
    require_thinking = require_thinking or "oci" in weights

    def scorer_of(part: str) -> Scorer:
        if not is_remote(part, environment):
            reward = RULE_REWARDS[part](limits) if part in RULE_REWARDS else OwnFunction(part)
            return Threaded(reward, workers[part], require_thinking)
        from rl_train_slime.rewards.remote.client import Client  # asyncio is slow to import.
        from rl_train_slime.rewards.remote.routes import Grade, Predict

        local = TEST_REWARDS.get(part)
        route = Grade(part, local(limits), limits, environment) if local else Predict(environment)
        return Client(route, bearer_token(environment), workers[part], require_thinking, outage_seconds)

    if not is_mix(name):
        return scorer_of(name)
    leader = min(weights, key=lambda part: (part not in TEST_REWARDS, part not in RULE_REWARDS, part == MODEL_REWARD))
    return Weighted({part: scorer_of(part) for part in weights}, weights, leader)
