import ast
import json
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import RL_TRAIN, read_jsonl, run, still_running, succeeded, wait_for, write_rows, write_word_model

from rl_train_slime.data.audit.command import AuditOptions, audit_file
from rl_train_slime.data.curriculum import command as curriculum
from rl_train_slime.data.prepare import command as preparing
from rl_train_slime.data.rows import read_rows
from rl_train_slime.data.sources import SOURCES
from rl_train_slime.data.sources.source import Hub
from rl_train_slime.errors import UserError

DOUBLE = "def double(x):\n    return 2 * x"
ASSERT = "assert double(3) == 6; assert double(2) == 4"
TEST = f"def test_it():\n    {ASSERT}"
CASES = json.dumps({"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6\n"]})
STATEMENT = (
    "Given a list of meeting times, each with a start and an end, work out the smallest number of rooms "
    "in which all of the meetings can be held without any two of them sharing a room."
)


def problem(name, label=TEST, reference=DOUBLE, prompt=None):
    return {
        "prompt": prompt or f"{name}: write double(x).",
        "label": label,
        "metadata": {"id": name, "reference": reference},
    }


def audited(rows, reward="kodcode", **options):
    report = audit_file(write_rows(Path("in.jsonl"), rows), Path("out.jsonl"), reward, AuditOptions(**options))
    return [row["faults"] for row in read_jsonl("out.jsonl")], report.text


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (
            "kodcode",
            [
                ([], problem("sound")),
                ([], problem("no reference", reference="")),
                ([], problem("a complete response", reference=f"Like so:\n```python\n{DOUBLE}\n```")),
                ([], problem("backticks", reference=f'{DOUBLE}\nFENCE = """\n```\n"""')),
                ([], problem("calls while collecting", f"FOUR = double(2) + 0\n{TEST}", "")),
                (["reference_fails"], problem("wrong", reference="def double(x): return x")),
                (["empty_passes"], problem("defines it", f"{DOUBLE}\n{TEST}")),
                (["empty_passes"], problem("checks nothing", "def test_it():\n    double(2)")),
                (["not_collected"], problem("syntax", "def test_it(:\n    assert 1")),
                (["not_collected"], problem("syntax alone", "def test_it(:\n    assert 1", "")),
                (["not_collected"], problem("yields", f"{TEST}\n    yield", "")),
                (["not_collected"], problem("no tests", "LIMIT = 3")),
                (["missing_package"], problem("reference's", reference=f"import absent_package\n{DOUBLE}")),
                (["missing_package"], problem("tests'", f"import absent_package\n{TEST}", "")),
                (["missing_package"], problem("later", f"{TEST}\ndef test_more():\n    import absent_package", "")),
                (["missing_package"], problem("skips", f"import pytest\npytest.importorskip('absent')\n{TEST}", "")),
                (["missing_package"], problem("submodule", f"import json.absent\n{TEST}")),
                (["shared_process"], problem("patches", TEST.replace("it()", "it(monkeypatch)"))),
                ([], problem("optional", f"try: import absent_package\nexcept ImportError: pass\n{TEST}", "")),
                (["not_collected"], problem("fixture", TEST.replace("it()", "it(absent)"), "")),
                (["reference_fails"], problem("misnamed", f"from solution import double\n{TEST}", "def other(): pass")),
                (
                    ["empty_passes"],
                    problem("class", "def test_it():\n    Stack().push(1)", "", "Write Stack, with push."),
                ),
                ([], problem("Chinese", prompt="请编写函数double。")),
                ([], problem("a sound copy", prompt="wrong: write double(x).")),
                (["duplicate"], problem("another", prompt="wrong: write double(x).")),
                (["unnamed"], problem("unnamed", prompt="Write a function that doubles a number.")),
                (["duplicate"], problem("again", prompt="SOUND:  write double(x).")),
            ],
        ),
        (
            "oci",
            [
                ([], problem("sound", ASSERT)),
                ([], problem("list", [ASSERT])),
                (["empty_passes"], problem("true", "assert True")),
                (["reference_fails"], problem("wrong", ASSERT.replace("4", "5"))),
                (["not_collected"], problem("no assert", "print(double(2))", "")),
            ],
        ),
        (
            "stdio",
            [
                ([], problem("sound", CASES, "print(2 * int(input()))")),
                (["reference_fails"], problem("wrong", CASES, "print(5)")),
                (["empty_passes"], problem("silent", json.dumps({"inputs": ["1"], "outputs": [""]}), "")),
                (["not_collected"], problem("asserts", ASSERT, "")),
            ],
        ),
    ],
    ids=["kodcode", "oci", "stdio"],
)
def test_each_row_gets_its_own_fault_and_no_other(reward, expected):
    rows = [row for _, row in expected]
    audited(rows, reward, clean=Path("clean.jsonl"), repeats=2, slow_seconds=60)
    assert [(row["faults"], {key: row[key] for key in rows[0]}) for row in read_jsonl("out.jsonl")] == expected
    assert read_jsonl("clean.jsonl") == [row for faults, row in expected if faults in ([], ["shared_process"])]


def test_many_faulty_labels_in_a_row_are_no_outage():
    rows = [problem(str(number), f"{ASSERT} + ({number}", prompt=f"<answer> {number}") for number in range(25)]
    assert audited(rows, "acecode")[0] == [["not_collected"]] * 25


def test_tests_that_pass_by_chance_are_flaky():
    by_chance = f"import random\n{TEST} and random.random() < 0.5"
    assert audited([problem("coin", by_chance)], repeats=40, slow_seconds=60)[0] == [["flaky"]]


def test_a_slow_reference_and_one_that_never_ends():
    slow, endless = f"import time\ntime.sleep(0.3)\n{DOUBLE}", "while True: pass"
    rows = [problem("slow", reference=slow), problem("endless", reference=endless)]
    faults, _ = audited(rows, repeats=1, overrides=["sandbox.cpu_seconds=1"])
    assert faults == [["slow"], ["reference_fails", "slow"]]


def test_a_models_tokenizer_and_context_decide_what_is_too_long(tmp_path):
    model = str(write_word_model(tmp_path / "model", context=400))
    rows = [problem("a", prompt="double " * 136), problem("b", prompt="double " * 137)]
    assert audited(rows, "coderm", model=model)[0] == [[], ["too_long"]]
    assert audited(rows, "coderm", model=model, max_prompt_tokens=201)[0] == [[], []]
    faults, text = audited(rows, "coderm", max_prompt_tokens=201)
    assert (faults, "about 302 tokens" in text, "No tests were run" in text) == ([["too_long"]] * 2, True, True)


def test_overlap_is_found_by_statement_tests_family_and_phrases():
    own_tests = f"{TEST}\n    assert double(100) == 200\n    assert double(-7) == -14\n"
    held_out = [
        {"question": STATEMENT, "task_id": "Rooms/1"},
        {"prompt": "Two.", "label": own_tests, "conversation_id": "Leetcode_17_I"},
        {"text": "Write a function to find the area of a circle."},
    ]
    rows = [
        {"prompt": STATEMENT.upper(), "label": "1"},
        {"prompt": f"Solve this. {STATEMENT.replace('Given', 'Take')} Be brief.", "label": "1"},
        {"prompt": "Other words for double.", "label": own_tests},
        {"prompt": "Its other form.", "label": "1", "conversation_id": "Leetcode_17_C"},
        {"prompt": "Write a function to find the area of a square.", "label": "1", "conversation_id": "Leetcode_18_C"},
    ]
    faults, text = audited(rows, "coderm", evaluation=[str(write_rows(Path("held.jsonl"), held_out))])
    assert (faults, "Rooms/1 in held.jsonl" in text) == ([["overlap"]] * 4 + [[]], True)


def test_a_benchmarks_test_split_is_read_through_datasets(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    write_rows(tmp_path / "repository/train.jsonl", [{"text": "Trained on.", "task_id": 601}])
    write_rows(tmp_path / "repository/test.jsonl", [{"text": "Held out.", "task_id": 11}])
    monkeypatch.setitem(SOURCES, "mbpp", replace(SOURCES["mbpp"], hub=Hub(str(tmp_path / "repository"))))
    rows = [{"prompt": prompt, "label": "1"} for prompt in ("Trained on.", "Held out.")]
    assert audited(rows, "coderm", evaluation=["mbpp"])[0] == [[], ["overlap"]]


def test_a_shared_template_is_no_overlap():
    rows = [{"prompt": f"{STATEMENT} The times are {n}, {n + 1} and {2 * n}.", "label": "1"} for n in range(30)]
    faults, _ = audited(rows[9:], "coderm", evaluation=[str(write_rows(Path("held.jsonl"), rows[:10]))])
    assert faults == [["overlap"]] + [[]] * 20


def test_accents_may_be_encoded_either_way():
    write_rows(Path("held.jsonl"), [{"prompt": "E\u0301cris f."}])
    assert audited([{"prompt": "\xc9cris f.", "label": "1"}], "coderm", evaluation=["held.jsonl"])[0] == [["overlap"]]


def test_tasks_in_system_messages_are_no_duplicates():
    prompts = [[{"role": "system", "content": task}, {"role": "user", "content": "Go."}] for task in "aba"]
    assert audited([{"prompt": prompt, "label": "1"} for prompt in prompts], "coderm")[0] == [[], [], ["duplicate"]]


def test_skipped_rows_keep_their_places(tmp_path):
    rows = [{"prompt": "p"}, problem("sound"), {"label": "l"}]
    with pytest.raises(UserError, match=r"--skip-bad-rows:\n  - line 1: no 'label' column"):
        audited(rows, "coderm")
    assert not Path("out.jsonl").exists()
    assert audited(rows, "coderm", skip_bad_rows=True)[0] == [["bad_row"], [], ["bad_row"]]


def test_the_clean_rows_of_a_csv_file_keep_their_messages():
    Path("in.csv").write_text('Prompt;Label;Faults\n"[{""role"": ""user"", ""content"": ""Hi""}]";1;old\n')
    audit_file(Path("in.csv"), Path("out.jsonl"), "coderm", AuditOptions(clean=Path("clean.jsonl")))
    assert read_rows("clean.jsonl") == read_rows("out.jsonl") == read_rows("in.csv")
    assert sorted(read_jsonl("out.jsonl")[0]) == ["Label", "fault_details", "faults", "prompt"]


@pytest.mark.parametrize("clean", ["in.jsonl", "out.jsonl"])
def test_no_output_replaces_the_input_or_the_other_output(clean):
    with pytest.raises(UserError, match="each a file of its own"):
        audited([problem("sound")], clean=Path(clean))


def test_a_sources_own_layout_gets_the_command_that_prepares_it():
    with pytest.raises(UserError, match="rl-train data prepare kodcode --from FILE"):
        audited([{"prompt": "p", "test": TEST}])


def test_a_custom_reward_is_audited_and_its_failure_is_no_finding_about_the_data():
    Path("own.py").write_text(
        "def reward(prompt, response, label):\n    return (1 if response == label else 0.1) / len(label[1:])\n"
    )
    write_rows(Path("in.jsonl"), [problem("a", "42", "42"), problem("b", "42", "41"), problem("c", "7", "7")])
    result = run(
        *RL_TRAIN, "data", "audit", "in.jsonl", "--reward=own:reward", "--out=out.jsonl", "--clean=clean.jsonl"
    )
    assert [row["faults"] for row in read_jsonl("out.jsonl")] == [[], ["reference_fails"], ["grader_error"]]
    assert (result.returncode, Path("clean.jsonl").exists()) == (3, False)


VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert (data_source, extra_info) == ("sums", {"id": 7, "note": "", "reference": extra_info["reference"]})
    return {"score": solution_str == str(ground_truth["value"])}
"""


@pytest.mark.parametrize("source", [None, "verl", "table"])
def test_a_verl_reward_file_gets_its_columns_unchanged_in_the_audit_and_a_curriculum(source):
    Path("verl_reward.py").write_text(VERL_REWARD)
    rows = [
        {
            "prompt": f"Add {reference} and 0.",
            "data_source": "sums",
            "reward_model": {"ground_truth": {"value": 2}},
            "extra_info": {"id": 7, "note": "", "reference": reference},
        }
        for reference in "32"
    ]
    file, reward = write_rows(Path("in.jsonl"), rows), "verl_reward.py:compute_score"
    if source:
        columns = {"reference": "extra_info.reference"}
        preparing.prepare(
            source, Path("out"), preparing.PrepareOptions(path="in.jsonl", test_rows="0", columns=columns)
        )
        file = Path(f"out/{source}-train.jsonl")
    audit_file(file, Path("audit.jsonl"), reward, AuditOptions())
    assert [row["faults"] for row in read_jsonl("audit.jsonl")] == [["reference_fails"], []]
    curriculum.write_curriculum(file, Path("ordered.jsonl"), curriculum.CurriculumOptions(reward=reward))
    assert [row.metadata["curriculum_rating"] for row in read_rows("ordered.jsonl")] == [1, 0]


def test_an_unknown_benchmark_is_refused_with_the_choices():
    file = write_rows(Path("in.jsonl"), [problem("1")])
    with pytest.raises(UserError, match=r"--eval 'banana' is neither a file nor one of .*humaneval"):
        audit_file(file, Path("out.jsonl"), "gsm8k", AuditOptions(evaluation=["banana"]))


def test_the_bundled_rows_need_no_audit():
    with pytest.raises(UserError, match="The bundled rows need no audit"):
        audit_file(Path("bundled:eval"), Path("out.jsonl"), "kodcode", AuditOptions())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_audit_leaves_nothing(tmp_path, stop):
    write_rows(Path("in.jsonl"), [problem(str(number), reference="while True: pass") for number in range(50)])
    command = [*RL_TRAIN, "data", "audit", "in.jsonl", "--reward=kodcode", "--out=out.jsonl", "--clean=clean.jsonl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as audit:
        assert audit.stderr.readline().startswith("Auditing")
        wait_for(psutil.Process(audit.pid).children)
        children = psutil.Process(audit.pid).children(recursive=True)
        audit.send_signal(stop)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]
    wait_for(lambda: not still_running(children))


def calls_not_in_the_prompt(row):
    """Look for each call with literal arguments in the text, with none of the audit's analysis."""
    calls = [node for node in ast.walk(ast.parse(row["label"])) if isinstance(node, ast.Call) and node.args]
    literal = [call for call in calls if not any(isinstance(n, ast.Name) for a in call.args for n in ast.walk(a))]
    return [text for call in literal if (text := ast.get_source_segment(row["label"], call)) not in row["prompt"]]


@pytest.mark.slow
def test_the_real_kodcode_rows(shared, tmp_path):
    (tmp_path / "raw").mkdir()
    for file in (shared / "data/kodcode").glob("rows-*.json"):
        (tmp_path / "raw" / file.name).symlink_to(file)
    preparing.prepare(
        "kodcode", tmp_path / "kodcode", preparing.PrepareOptions(path="raw", train_rows="all", test_rows="0")
    )
    words = ["kodcode/kodcode-train.jsonl", "--reward=kodcode", "--out=out.jsonl", "--repeats=1", "--slow-seconds=60"]
    summary = succeeded(run(*RL_TRAIN, "data", "audit", *words)).stdout
    rows = [row for row in read_jsonl("out.jsonl") if row["faults"] not in ([], ["shared_process"])]
    weak = [row for row in rows if row["faults"] == ["examples_pass"]]
    assert len(weak) == 34 and not [call for row in weak for call in calls_not_in_the_prompt(row)]
    flagged = {row["metadata"]["family"]: row["faults"] for row in rows if row not in weak}
    assert flagged.pop("Algorithm_00000068", ["missing_package"]) == ["missing_package"]  # It needs scipy.
    assert flagged == {"Algorithm_00000041": ["empty_passes"], "Prefill_00000003": ["not_collected"]}
    assert "Algorithm_00000041_I: an empty solution" in summary


@pytest.mark.parametrize("given", ["table/table-train.jsonl", "table", "table.zip"])
def test_the_training_split_is_compared_with_its_held_out_split(tmp_path, given):
    write_rows(Path("raw.jsonl"), [{"prompt": f"{start} {STATEMENT}", "label": "1"} for start in ("One.", "Two.")])
    preparing.prepare("table", tmp_path / "table", preparing.PrepareOptions(path="raw.jsonl", test_rows="1"))
    shutil.make_archive("table", "zip", base_dir="table")
    audit_file(Path(given), Path("out.jsonl"), "coderm", AuditOptions())
    assert [row["faults"] for row in read_jsonl("out.jsonl")] == [["overlap"]]
