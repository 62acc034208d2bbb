"""How often the grader agrees with known verdicts. Usage: python benchmarks/agreement.py DATA_FOLDER"""

import sys
from pathlib import Path

import reference_data

from rl_train_slime.rewards import Grader, Status


def main(data: Path) -> None:
    sets = {
        "KodCode, Qwen2.5": ("kodcode", reference_data.kodcode_answers(data, "graded-answers.jsonl")),
        "KodCode, DeepSeek-R1": ("kodcode", reference_data.kodcode_answers(data, "thinking-answers.jsonl")),
        "HumanEval": ("oci", reference_data.humaneval(data)),
        "MBPP": ("oci", reference_data.mbpp(data)),
        "MBPP, sanitized": ("oci", reference_data.sanitized_mbpp(data)),
        "APPS": ("stdio", reference_data.apps(data)),
    }
    for title, (reward, known) in sets.items():
        with Grader(reward) as grader:
            verdicts = grader.grade(each.answer for each in known)
        pairs = zip(known, verdicts, strict=True)
        differences = [(each, verdict) for each, verdict in pairs if each.passes != (verdict.status is Status.PASSED)]
        together = sum("in one process" in verdict.detail for verdict in verdicts)
        print(f"{title}: {len(known) - len(differences)} of {len(known)} agree; {together} ran in one process")
        for each, verdict in differences:
            print(f"  {each.name}: {verdict.status}: {verdict.detail[:150]!a}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
