import json
import os
import subprocess
import sys

import pytest
from support import CHECKOUT, write_rows

from rl_train_slime.engines.slime.checkouts import checkout_problems

HOLD_NAMESPACE = """
import sys
from rl_train_slime.launch.linux import enter_loopback_namespace
print(enter_loopback_namespace(), flush=True)
sys.stdin.read()
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("slime") and checkout_problems():
        pytest.skip("needs slime at SLIME_HOME and Megatron-LM at MEGATRON_HOME")


@pytest.fixture(autouse=True)
def own_surroundings(request, tmp_path, monkeypatch):
    """No test sees the developer's runs, keys or cluster, nor slime unless it asks for it."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_API_KEY", "CODERM_URL", "RAY_AUTH_TOKEN", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("slime"):
        monkeypatch.setenv("SLIME_HOME", str(tmp_path / "slime"))
        monkeypatch.setenv("MEGATRON_HOME", str(tmp_path / "Megatron-LM"))


@pytest.fixture(scope="session")
def shared():
    """Public data and cases that are kept beside the checkout, because their licences differ from ours."""
    folder = CHECKOUT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder


@pytest.fixture
def kodcode_rows(shared, tmp_path):
    """Real KodCode problems in CodeRM-NT's layout, with its scalar id column."""
    problems = json.loads((shared / "data/kodcode/rows-prefill.json").read_text())
    rows = [{"prompt": p["question"], "label": p["test_code"], "conversation_id": p["question_id"]} for p in problems]
    return write_rows(tmp_path / "kodcode.jsonl", rows)


@pytest.fixture
def pretend_gpus(tmp_path, monkeypatch):
    """Put an nvidia-smi on PATH that lists this many GPUs."""

    def install(count, link="PIX"):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        listing = "".join(f"GPU {index}: Card (UUID: GPU-{index})\n" for index in range(count))
        program.write_text(f'#!/bin/sh\nif [ "$1" = -L ]; then printf "{listing}"; else echo "GPU0 X {link}"; fi\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    return install


@pytest.fixture
def loopback_only():
    """A command prefix that enters a network with only loopback. Ray probes outside addresses, so it needs one."""
    command = [sys.executable, "-c", HOLD_NAMESPACE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        if holder.stdout.readline().strip() != "True":
            pytest.skip("this host allows no network namespace")
        own_user = os.path.samefile(f"/proc/{holder.pid}/ns/user", "/proc/self/ns/user")  # noqa: PTH121
        yield [
            "nsenter",
            f"--target={holder.pid}",
            "--net",
            *([] if own_user else ["--user", "--preserve-credentials"]),
        ]
