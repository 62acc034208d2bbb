import json

import pytest

from rl_train_slime.rewards import Answer, Grader
from rl_train_slime.sandbox import Limits


@pytest.mark.parametrize("reward", ["kodcode", "oci", "stdio", "gsm8k", "math", "countdown"])
def test_every_reported_fault_gets_its_expected_verdict(shared, reward):
    files = [shared / "cases" / name for name in ("rewards.jsonl", "faults.jsonl")]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    cases = [row for row in rows if row["reward_name"] == reward]
    with Grader(reward, Limits(cpu_seconds=2)) as grader:
        verdicts = grader.grade(Answer(case["prompt"], case["response"], case["label"]) for case in cases)

    assert cases
    assert {case["name"]: (v.reward, v.status) for case, v in zip(cases, verdicts, strict=True)} == {
        case["name"]: (case["expect"], case["expect_status"]) for case in cases
    }
