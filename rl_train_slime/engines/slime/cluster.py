"""Where slime runs: its share of the GPUs, and the Ray cluster that holds them."""

import math

from rl_train_slime.engines.loopback import LOOPBACK
from rl_train_slime.engines.plan import Cluster
from rl_train_slime.engines.slime.flag_table import Flag
from rl_train_slime.engines.slime.layout import gpus_per_node, stays_on_loopback
from rl_train_slime.recipes import Recipe

# Beside one CPU for each GPU: the rollout manager, its lock and the engines' actors.
EXTRA_RAY_CPUS = 3
# Ray's defaults for these are fixed ports, which another cluster on the host may hold. 0 picks a free one.
ANY_FREE_PORT = ("dashboard-agent-listen-port", "min-worker-port", "max-worker-port")


def cluster_flags(recipe: Recipe) -> dict[str, Flag]:
    gpus, parallel = recipe.gpus, recipe.parallel
    per_node, is_spread = gpus_per_node(recipe), gpus.nodes > 1
    # slime places the trainer by the product of its two flags, so 12 GPUs on nodes of 8 can be called 3 x 4.
    group = gpus.train if gpus.train <= per_node else math.gcd(gpus.train, per_node)
    return {
        "actor-num-nodes": Flag(gpus.train // group, "gpus.nodes"),
        "actor-num-gpus-per-node": Flag(group, "gpus.train"),
        "num-gpus-per-node": Flag(per_node, "gpus.nodes" if is_spread else None),
        "colocate": Flag(gpus.colocate, "gpus.colocate"),
        "rollout-num-gpus": Flag(not gpus.colocate and gpus.rollout, "gpus.rollout"),
        "rollout-num-gpus-per-engine": Flag(gpus.per_engine, "gpus.per_engine"),
        "sglang-mem-fraction-static": Flag(gpus.memory_share or False, "gpus.memory_share"),
        "router-prometheus-host": Flag(stays_on_loopback(recipe) and LOOPBACK),
        "tensor-model-parallel-size": Flag(parallel.tp, "parallel.tp"),
        "pipeline-model-parallel-size": Flag(parallel.pp, "parallel.pp"),
        "context-parallel-size": Flag(parallel.cp, "parallel.cp"),
        "sequence-parallel": Flag(parallel.tp > 1),
        "use-dynamic-batch-size": Flag(True, "parallel.tokens_per_gpu"),
        "max-tokens-per-gpu": Flag(parallel.tokens_per_gpu, "parallel.tokens_per_gpu"),
        "balance-data": Flag(True),
        "recompute-granularity": Flag("full"),
        "recompute-method": Flag("uniform"),
        "recompute-num-layers": Flag(1),
    }


def ray_cluster(recipe: Recipe, python: str) -> Cluster:
    if recipe.ray.address or recipe.gpus.nodes > 1:
        return Cluster(address=recipe.ray.address or own_dashboard(recipe), start=None)
    start = [python, "-m", "ray.scripts.scripts", *head_arguments(recipe, "--node-ip-address=127.0.0.1")]
    return Cluster(address=own_dashboard(recipe), start=start)


def own_dashboard(recipe: Recipe) -> str:
    return f"http://127.0.0.1:{recipe.ray.dashboard_port}"


def head_arguments(recipe: Recipe, *address: str) -> list[str]:
    return [
        *("start", "--head", "--block", "--disable-usage-stats", *address),
        # The dashboard runs any job that it is sent, so it must not face the network.
        "--dashboard-host=127.0.0.1",
        f"--dashboard-port={recipe.ray.dashboard_port}",
        f"--port={recipe.ray.port}",
        *_node_arguments(recipe),
    ]


def worker_arguments(recipe: Recipe) -> list[str]:
    """All but the head's --address."""
    return ["start", "--block", "--disable-usage-stats", *_node_arguments(recipe)]


def _node_arguments(recipe: Recipe) -> list[str]:
    gpus = gpus_per_node(recipe)
    return [
        f"--num-gpus={gpus}",
        f"--num-cpus={gpus + min(gpus, recipe.gpus.generating) + EXTRA_RAY_CPUS}",
        *(f"--{port}=0" for port in ANY_FREE_PORT),
    ]


def cluster_notes(recipe: Recipe) -> list[str]:
    gpus, per_node = recipe.gpus, gpus_per_node(recipe)
    notes = []
    if gpus.nodes > 1 and not recipe.is_rehearsal:
        needs = "" if recipe.ray.address else " Set ray.address to their cluster, or start one with --slurm."
        notes.append(f"Runs on {gpus.nodes} nodes of {per_node} GPU(s).{needs}")
        if gpus.train > per_node and per_node % recipe.parallel.tp:
            notes.append(f"parallel.tp ({recipe.parallel.tp}) splits layers across nodes, which is slow.")
    if recipe.ray.address:
        notes.append("The cluster needs this package, the same paths, and any secrets in its own environment.")
    if not stays_on_loopback(recipe) and not recipe.is_rehearsal:
        notes.append("SGLang's and the router's ports face the network and have no authentication. Use a trusted one.")
    return notes
