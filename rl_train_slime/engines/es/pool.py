"""The workers, as Ray's actors."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from rl_train_slime.engines.es.worker import Worker
from rl_train_slime.engines.machine import RAY_ON_LOOPBACK, new_ray_folder
from rl_train_slime.errors import UserError
from rl_train_slime.rewards import GraderFault

PLACEMENT_SECONDS = 120
OBJECT_STORE_BYTES = 128 << 20  # Ray would reserve a third of the memory, and nothing large travels.
OWN_CLUSTER = {
    "RAY_AUTH_MODE": "token",
    **RAY_ON_LOOPBACK,
    "RAY_USAGE_STATS_ENABLED": "0",
}


class WorkerLost(Exception):
    """A worker's process has died. Starting again from the last checkpoint may well succeed."""


class Pool:
    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors

    def __len__(self) -> int:
        return len(self._actors)

    def each(self, method: str, *arguments: Any) -> list[Any]:
        """Every worker makes the same call."""
        import ray

        with _own_errors():
            return list(ray.get([getattr(actor, method).remote(*arguments) for actor in self._actors]))

    def share(self, method: str, calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Each call goes to the next idle worker. Yields its number and its result, in the order that they end."""
        import ray

        waiting, idle = list(enumerate(calls))[::-1], list(self._actors)
        running: dict[Any, tuple[int, Any]] = {}
        while waiting or running:
            while waiting and idle:
                (number, arguments), actor = waiting.pop(), idle.pop()
                running[getattr(actor, method).remote(*arguments)] = number, actor
            [ended], _ = ray.wait(list(running))
            number, actor = running.pop(ended)
            idle.append(actor)
            with _own_errors():
                result = ray.get(ended)
            yield number, result


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    from ray import exceptions

    try:
        yield
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | GraderFault):
            raise error.cause from None
        raise
    except (exceptions.RayActorError, exceptions.OutOfMemoryError) as error:
        raise WorkerLost(str(error)) from None


@contextlib.contextmanager
def started(workers: int, *, on_gpu: bool, joins: bool) -> Iterator[Pool]:
    """`joins` means that this process is a job on a running cluster."""
    with _joined_cluster() if joins else _own_cluster(workers, on_gpu):
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        places = ray.util.placement_group([{"CPU": 1, "GPU": 1} if on_gpu else {"CPU": 1}] * workers, "SPREAD")
        if not places.wait(PLACEMENT_SECONDS):
            free = ray.available_resources()
            raise UserError(
                f"Ray found no room for {workers} worker(s) with a CPU{' and a GPU' * on_gpu} each. It has "
                f"{free.get('CPU', 0):g} CPU(s) and {free.get('GPU', 0):g} GPU(s) free. Is another job running?"
            )
        actor = ray.remote(num_cpus=1, num_gpus=int(on_gpu))(Worker)
        strategies = (PlacementGroupSchedulingStrategy(places, number) for number in range(workers))
        yield Pool([actor.options(scheduling_strategy=strategy).remote() for strategy in strategies])


@contextlib.contextmanager
def _joined_cluster() -> Iterator[None]:
    import ray

    with ray.init("auto"):
        yield


@contextlib.contextmanager
def _own_cluster(workers: int, on_gpu: bool) -> Iterator[None]:
    os.environ.update(OWN_CLUSTER, RAY_AUTH_TOKEN=secrets.token_hex(32))  # Ray reads these as it is imported.
    import ray

    folder = new_ray_folder()
    # Even with the dashboard and usage statistics off, that server would start and ask the clouds' metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.init(
            "local",
            num_cpus=workers,
            num_gpus=workers * on_gpu,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level="warning",
            _temp_dir=str(folder),
        )
    try:
        with cluster:
            yield
    except WorkerLost as lost:
        raise WorkerLost(f"{lost}\nRay's own logs are in {folder}/session_latest/logs") from None
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
