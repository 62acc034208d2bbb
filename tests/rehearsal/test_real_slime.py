"""The launch scripts on unmodified slime, Megatron, Ray and SGLang. Each takes a few minutes on two cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import CHECKOUT, SMOLLM2, flags_of, read_jsonl, run, succeeded

from rl_train_slime.models.source import fetch_model, find_model
from rl_train_slime.rehearsal.environment import rehearsal_python

pytestmark = pytest.mark.slime

LENGTH_AS_REWARD = """
import http.server, json
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": 2 + len(request["response"]) / 1000}).encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8100), Handler)
print(flush=True)
server.serve_forever()
"""
# Of each eight answers that it sees, it fails on three, however often they are retried.
UNRELIABLE_REWARD = """
import threading
numbers, lock = {}, threading.Lock()
def score(prompt, response, label):
    with lock:
        number = numbers.setdefault((prompt, response), len(numbers))
    if number % 8 in (1, 2, 7):
        raise ConnectionError("the judge is away")
    return 5 + number % 8
"""


@pytest.fixture
def rehearse(loopback_only):
    rehearsal_python()  # Set up while there is a network.

    def start(script, *arguments):
        command = ["bash", CHECKOUT / "scripts" / script, *arguments, "run.dir=r", "--rehearse"]
        output = succeeded(run(*loopback_only, *command, timeout=1800)).stdout
        rows = read_jsonl("r/metrics.jsonl")
        print(*rows, sep="\n")
        assert "The rehearsal passed" in output
        assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
        assert max(row["logprob_gap"] for row in rows) < 0.1
        assert any(row["no_signal"] < 1 and row["grad_norm"] > 0 for row in rows)
        assert Path("r/checkpoints/latest_checkpointed_iteration.txt").read_text() == str(len(rows) - 1)
        summary = json.loads(Path("r/summary.json").read_text())
        assert (summary["before"]["step"], summary["after"]["step"]) == (0, len(rows))
        return output, rows, flags_of(json.loads(Path("r/plan.json").read_text())["argv"])

    return start


def test_glm4_at_tp_2_on_real_kodcode_rows(rehearse, kodcode_rows):
    output, rows, flags = rehearse("run-glm4.sh", "test", f"data.train={kodcode_rows}")
    assert (flags["tensor-model-parallel-size"], flags["rotary-interleaved"], len(rows)) == ("2", "", 3)
    assert "parallel.cp: 2 -> 1" in output
    assert any(row["status/failed"] for row in rows)


def test_qwen3_at_tp_2_and_pp_2_with_wandb(rehearse, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789" * 4)
    output, _, flags = rehearse("run-qwen3.sh", "test", "parallel.pp=2", "parallel.cp=2")
    assert (flags["tensor-model-parallel-size"], flags["pipeline-model-parallel-size"]) == ("2", "2")
    assert list(Path("r/wandb").glob("offline-run-*"))
    assert key not in output + Path("r/plan.json").read_text()


def test_smollm2_earns_real_mixed_rewards(rehearse):
    fetch_model(find_model(SMOLLM2))
    _, rows, _ = rehearse("run-glm4.sh", "test", f"model.path={SMOLLM2}", "train.steps=2")
    assert 0 < sum(row["status/passed"] for row in rows) < len(rows)


def test_rm_trains_on_a_servers_scores_and_resumes_for_longer(rehearse, loopback_only):
    with subprocess.Popen([*loopback_only, sys.executable, "-c", LENGTH_AS_REWARD], stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            arguments = ["run-glm4.sh", "rm", "parallel.tp=1", "train.optimizer_steps=2"]
            _, first, _ = rehearse(*arguments, "train.steps=2")
            output, rows, _ = rehearse(*arguments, "train.steps=3")
        finally:
            server.kill()
    assert "Resumes from its checkpoint after step 2" in output
    assert rows[:2] == first
    assert all(2 < row["reward"] < 3 for row in rows)


def test_answers_that_the_grader_fails_on_are_left_out(rehearse, tmp_path, monkeypatch):
    (tmp_path / "unreliable.py").write_text(UNRELIABLE_REWARD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    settings = ["reward=unreliable:score", "parallel.tp=1", "train.steps=2", "train.kl_coef=0.01", "sandbox.workers=4"]
    output, rows, _ = rehearse("run-glm4.sh", "test", *settings)
    assert all(row["faults"] and row["status/error"] == row["faults"] / 8 for row in rows)
    assert all(row["reward"] >= 5 and row["grading_seconds"] > 0 and row["loss"] is not None for row in rows)
    slimes_means = [float(mean) for mean in re.findall(r"'rollout/raw_reward': ([\d.]+)", output)]
    assert slimes_means == pytest.approx([row["reward"] for row in rows])
    assert "the judge is away" in output
    assert all(result["errors"] and result["pass_rate"] == 1 for result in read_jsonl("r/evaluations.jsonl"))
