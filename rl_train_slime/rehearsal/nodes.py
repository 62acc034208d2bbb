"""The rehearsal of a launch on several nodes, which makes two of its own."""

import math
import os
import secrets
import subprocess
import sys

from rl_train_slime.engines.loopback import LOOPBACK
from rl_train_slime.engines.plan import Plan, TwoNodeCluster
from rl_train_slime.engines.slime.cluster import head_arguments, own_dashboard, worker_arguments
from rl_train_slime.engines.slime.layout import ADDRESS_VARIABLES, EXTERNAL_ENGINES
from rl_train_slime.launch import ray_node, two_nodes
from rl_train_slime.recipes import Recipe
from rl_train_slime.recipes.loader import replace
from rl_train_slime.rewards.addresses import TOKEN_VARIABLE

NODES = 2


def obstacle(*, needs_network: bool) -> str | None:
    """Why there can be only one node."""
    if needs_network:
        return "it must reach a server of yours, and two nodes would have no route out"
    trial = subprocess.run([sys.executable, "-P", "-m", two_nodes.__name__], capture_output=True, errors="replace")
    return trial.stderr.strip().rpartition("\n")[2] or "the attempt failed" if trial.returncode else None


def spread(small: Recipe) -> Recipe:
    """Half of the trainer's ranks on each node. SGLang and the reward server are on the head."""
    os.environ.setdefault(TOKEN_VARIABLE, secrets.token_hex(32))  # The reward server gets callers from elsewhere.
    changes = {
        "gpus.nodes": NODES,
        "gpus.train": max(NODES, small.gpus.train),
        f"slime.{EXTERNAL_ENGINES}": str(small.slime[EXTERNAL_ENGINES]).replace(LOOPBACK, two_nodes.HEAD_ADDRESS),
        "env.GLOO_SOCKET_IFNAME": two_nodes.INTERFACE,
        "env.RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    if small.gpus.train == 1:  # The second rank is then a replica, which needs an equal share of the answers.
        samples = small.rollout.samples + small.answers_per_step % NODES
        steps = math.gcd(small.train.optimizer_steps, small.rollout.prompts * samples // NODES)
        changes |= {"rollout.samples": samples, "train.optimizer_steps": steps}
    env = {name: value for name, value in small.env.items() if name not in ADDRESS_VARIABLES}  # Each node sets its own.
    return replace(small.model_copy(update={"env": env}), changes)


def with_two_nodes(plan: Plan, small: Recipe) -> Plan:
    """They start as they do under Slurm."""
    node = [plan.argv[0], *ray_node.COMMAND, f"{two_nodes.HEAD_ADDRESS}:{small.ray.port}"]
    cluster = TwoNodeCluster(
        address=own_dashboard(small), start=node + head_arguments(small), worker=node + worker_arguments(small)
    )
    return plan.model_copy(update={"ray": cluster})
