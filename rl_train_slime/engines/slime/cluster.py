"""Where slime runs: its share of the GPUs, and the Ray cluster that holds them."""

from rl_train_slime.engines.plan import Cluster
from rl_train_slime.engines.slime.flag_table import Flag
from rl_train_slime.recipes import Recipe

# Beside one CPU for each GPU: the rollout manager, its lock and the engines' actors.
EXTRA_RAY_CPUS = 3
# Ray's defaults for these are fixed ports, which another cluster on the host may hold. 0 picks a free one.
ANY_FREE_PORT = ("dashboard-agent-listen-port", "min-worker-port", "max-worker-port")


def cluster_flags(recipe: Recipe) -> dict[str, Flag]:
    gpus, parallel = recipe.gpus, recipe.parallel
    return {
        "actor-num-nodes": Flag(1, "gpus.train"),
        "actor-num-gpus-per-node": Flag(gpus.train, "gpus.train"),
        "num-gpus-per-node": Flag(gpus.total),
        "colocate": Flag(gpus.colocate, "gpus.colocate"),
        "rollout-num-gpus": Flag(not gpus.colocate and gpus.rollout, "gpus.rollout"),
        "rollout-num-gpus-per-engine": Flag(gpus.per_engine, "gpus.per_engine"),
        "sglang-mem-fraction-static": Flag(gpus.memory_share or False, "gpus.memory_share"),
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
    if recipe.ray.address:
        return Cluster(address=recipe.ray.address, start=None)
    start = [
        *(python, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats"),
        "--node-ip-address=127.0.0.1",
        # The dashboard runs any job that it is sent, so it must not face the network.
        "--dashboard-host=127.0.0.1",
        f"--dashboard-port={recipe.ray.dashboard_port}",
        f"--port={recipe.ray.port}",
        f"--num-gpus={recipe.gpus.total}",
        f"--num-cpus={recipe.gpus.total + recipe.gpus.generating + EXTRA_RAY_CPUS}",
        *(f"--{port}=0" for port in ANY_FREE_PORT),
    ]
    return Cluster(address=f"http://127.0.0.1:{recipe.ray.dashboard_port}", start=start)


def cluster_notes(recipe: Recipe) -> list[str]:
    notes = []
    if recipe.ray.address:
        notes.append("The cluster needs this package, the same paths, and any secrets in its own environment.")
    return notes
