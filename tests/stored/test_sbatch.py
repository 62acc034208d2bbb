"""The sbatch script that the release wrote. It runs with a Slurm that only records each step's command."""

import json
import os
import runpy
import socket
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from support import flags_of, run, succeeded

from rl_train_slime.launch.planning import dry_run

SCONTROL = "#!/bin/bash\necho ' NodeAddr=head'\n"
SRUN = """#!/bin/bash
[[ $* == *getent* ]] && exec echo '127.0.0.1 STREAM'
printf '%s\\n' "$@" >"step-$$"
# Ray's nodes last as long as the job, and the other steps wait for both.
[[ $* == *ray_node* ]] && exec tail --pid=$PPID -s 0.1 -f /dev/null &>/dev/null
until (($(grep -l ray_node step-* | wc -l) == 2)); do sleep 0.1; done
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")


@pytest.fixture(scope="module")
def steps(tmp_path_factory, stored):
    """What follows `python -m` in each step: the launcher, the wait for the nodes, a worker and the head."""
    folder = tmp_path_factory.mktemp("job")
    for name, text in (("scontrol", SCONTROL), ("srun", SRUN)):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    slurm = {"SLURMD_NODENAME": "head", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1"}
    script = folder / "job.sbatch"
    script.write_text((stored / script.name).read_text().replace("/srv/example", str(folder)))
    succeeded(run("bash", script, env=slurm | {"PATH": f"{folder}:{os.environ['PATH']}"}, timeout=60))
    commands = sorted(file.read_text().partition("\n-m\n")[2].splitlines() for file in folder.glob("step-*"))
    return dict(zip(("launcher", "dashboard", "worker", "head"), commands, strict=True))


def run_module(monkeypatch, module, *arguments):
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")


def test_its_launch_is_planned(steps, monkeypatch):
    plans = []
    monkeypatch.setattr("rl_train_slime.launch.launcher.launch", lambda recipe, **_: plans.append(dry_run(recipe)))
    with pytest.raises(SystemExit) as ended:
        run_module(monkeypatch, *steps["launcher"])
    [plan] = plans
    assert not ended.value.code
    assert (flags_of(plan.argv)["rollout-num-gpus"], Path(plan.run_dir).name) == ("8", "cluster-run")


@pytest.mark.parametrize("role", ["head", "worker"])
def test_its_nodes_become_ray(steps, monkeypatch, role):
    module, _, *arguments = steps[role]
    commands = []
    monkeypatch.setattr(os, "execve", lambda program, command, env: commands.append(command))
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        run_module(monkeypatch, module, address, *arguments)
    [command] = commands
    assert {"ray.scripts.scripts", *arguments, "--node-ip-address=127.0.0.1"} <= set(command)
    assert ("--head" if role == "head" else f"--address={address}") in command


def test_it_waits_for_its_nodes(steps, monkeypatch, capsys):
    module, _, count = steps["dashboard"]
    nodes = [{"state": "ALIVE", "node_id": name, "node_ip": name, "resources_total": {}} for name in "ab"]
    Path("api/v0").mkdir(parents=True)
    Path("api/v0/nodes").write_text(json.dumps({"data": {"result": {"result": nodes}}}))
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as dashboard:
        threading.Thread(target=dashboard.handle_request, daemon=True).start()
        run_module(monkeypatch, module, f"http://127.0.0.1:{dashboard.server_port}", count)
    assert "GET /api/v0/nodes" in capsys.readouterr().err
