"""A Ray cluster's HTTP interface, which needs no Ray here. As a script, this waits for the cluster's nodes.

Usage: dashboard ADDRESS NODES
"""

import contextlib
import functools
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from rl_train_slime.errors import UserError, some_of
from rl_train_slime.launch.ray_token import TOKEN_VARIABLE, users_token

REQUEST_SECONDS = 20
JOIN_SECONDS = 900  # A node may first have to unpack a container.
AGENT_SECONDS = 120
UNFINISHED = ("PENDING", "RUNNING")
Pause = Callable[[], None]


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    gpus: int
    cpus: int

    def __str__(self) -> str:
        return f"node {self.address}"


class Silent(UserError):
    """The dashboard gave no useful answer, which a later request may still get."""


class Dashboard:
    def __init__(self, address: str, token: str | None = None) -> None:
        self.address = address
        token = token or users_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def nodes(self) -> list[Node]:
        """The living ones."""
        reply = self._ask("GET", "v0/nodes", params={"limit": 10_000})
        try:
            living = [each for each in reply["data"]["result"]["result"] if each["state"] == "ALIVE"]
            return sorted(map(_node, living), key=lambda node: node.address)
        except (KeyError, TypeError):
            raise Silent(f"What answers at ray.address {self.address} is not a Ray dashboard.") from None

    def wait_for_nodes(self, count: int, pause: Pause) -> None:
        deadline, joined = time.monotonic() + JOIN_SECONDS, list[Node]()
        while len(joined) < count:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Only {len(joined)} of {count} nodes joined Ray in {JOIN_SECONDS} seconds: "
                    f"{some_of(map(str, joined)) or 'none'}. Look in Ray's output for what stopped the others."
                )
            pause()
            with contextlib.suppress(Silent):
                joined = self.nodes()

    def output_of(self, command: str, env: Mapping[str, str], seconds: float, pause: Pause) -> str:
        """Run a short job, and return its log however it ends."""
        name = f"rl-train-check-{uuid.uuid4().hex[:12]}"
        submission = {"entrypoint": command, "submission_id": name, "runtime_env": {"env_vars": dict(env)}}
        deadline = time.monotonic() + seconds
        try:
            self._ask_patiently(pause, "POST", "jobs/", json=submission)
            while (job := self._ask_patiently(pause, "GET", f"jobs/{name}"))["status"] in UNFINISHED:
                if time.monotonic() > deadline:
                    raise UserError(f"The Ray cluster at {self.address} did not finish a job in {seconds:.0f} seconds.")
                pause()
            return str(self._ask_patiently(pause, "GET", f"jobs/{name}/logs")["logs"] or job["message"])
        finally:
            with contextlib.suppress(UserError):
                self._ask("POST", f"jobs/{name}/stop")

    def end_job(self, name: str) -> None:
        """Returns once the job has ended, or if this cluster never had it."""
        pause, deadline = functools.partial(time.sleep, 1), time.monotonic() + AGENT_SECONDS
        while any(
            job["submission_id"] == name and job["status"] in UNFINISHED
            for job in self._ask_patiently(pause, "GET", "jobs/")
        ):
            if time.monotonic() > deadline:
                raise UserError(
                    f"This run's earlier job {name} on {self.address} does not stop. End it, and try again."
                )
            self._ask_patiently(pause, "POST", f"jobs/{name}/stop")
            pause()

    def _ask_patiently(self, pause: Pause, method: str, route: str, **options: Any) -> Any:
        """A new cluster's job agent starts after its dashboard, and a busy dashboard can drop a request."""
        deadline = time.monotonic() + AGENT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(Silent):
                return self._ask(method, route, **options)
            pause()
        return self._ask(method, route, **options)

    def _ask(self, method: str, route: str, **options: Any) -> Any:
        try:
            with httpx.Client(timeout=REQUEST_SECONDS, headers=self._headers, trust_env=False) as client:
                reply = client.request(method, f"{self.address.rstrip('/')}/api/{route}", **options)
            if reply.status_code in (401, 403):
                raise UserError(f"The Ray cluster at {self.address} refuses us. Export its token as {TOKEN_VARIABLE}.")
            return reply.raise_for_status().json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise Silent(f"No Ray dashboard answers at ray.address {self.address} ({reason}).") from None


def _node(described: Mapping[str, Any]) -> Node:
    resources = described["resources_total"]
    return Node(described["node_id"], described["node_ip"], int(resources.get("GPU", 0)), int(resources.get("CPU", 0)))


if __name__ == "__main__":
    try:
        Dashboard(sys.argv[1]).wait_for_nodes(int(sys.argv[2]), lambda: time.sleep(1))
    except UserError as error:
        sys.exit(f"Error: {error}")
