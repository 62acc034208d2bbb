"""What a trainer on a cluster must be told, since it has none of the launcher's variables."""

import os

from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import addresses
from rl_train_slime.rewards.catalogue import JUDGED_REWARD


def server_variables(recipe: Recipe) -> dict[str, str]:
    """Those of this shell that name the rewards' servers. None of them is a secret."""
    names = [addresses.CODERM_VARIABLE] * recipe.uses_reward_model + [addresses.EXEC_VARIABLE]
    if JUDGED_REWARD in recipe.reward_parts:
        addresses.judge_url(os.environ | recipe.env)  # It refuses an address with a key in it, which a plan would show.
        names += [addresses.JUDGE_VARIABLE, addresses.JUDGE_MODEL_VARIABLE, addresses.JUDGE_CHECK_VARIABLE]
    return {name: os.environ[name] for name in names if os.environ.get(name)}
