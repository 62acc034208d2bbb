import json
import zipfile
from pathlib import Path

import pytest
from support import RL_TRAIN, run, succeeded, write_rows, write_word_model

from rl_train_slime.data.rows import read_rows
from rl_train_slime.launch.data_checks import audit_data, read_data
from rl_train_slime.models.source import find_model
from rl_train_slime.recipes import load_recipe
from rl_train_slime.rehearsal.settings import with_available_data
from rl_train_slime.runs import RunDir

ROWS = [
    {"prompt": f"Write f{n}().", "label": f"def test_it():\n    assert f{n}() == 1", "id": f"p{n}"} for n in range(8)
]
OWN_DATA = ("data.train=train.jsonl", "data.eval=")


def checked(*overrides, recipe="glm4-kodcode"):
    write_word_model(Path("model"), context=2100)
    recipe, problems, notes = (
        load_recipe(recipe, ["model.path=model", "reward=kodcode", "rollout.max_tokens=2048", *overrides]),
        [],
        [],
    )
    data = read_data(recipe, problems, notes)
    audit_data(recipe, find_model("model"), data, problems, notes)
    return data, "\n".join(problems), "\n".join(notes)


def test_sound_data_passes_without_a_word():
    write_rows(Path("train.jsonl"), ROWS)
    assert checked(*OWN_DATA)[1:] == ("", "")


@pytest.mark.parametrize(("recipe", "source"), [("glm4-kodcode", "kodcode"), ("qwen3-oci", "oci")])
def test_missing_default_data_gets_the_command_that_makes_it(recipe, source):
    assert f"Make it with: rl-train data prepare {source} --out data/{source}" in checked(recipe=recipe)[1]


def test_a_zip_is_found_and_split_without_being_unpacked():
    Path("data").mkdir()
    with zipfile.ZipFile("data/kodcode.zip", "w") as archive:
        archive.writestr("kodcode/kodcode-train.jsonl", "\n".join(map(json.dumps, ROWS)))
        archive.writestr("kodcode/kodcode-test.jsonl", json.dumps(ROWS[0]))
    data, problems, notes = checked()
    assert (len(data["train"]), len(data["eval"]), problems) == (8, 1, "")
    assert "data/kodcode.zip/kodcode-train.jsonl is used" in notes
    assert "p0: it has the statement of p0 of data.eval" in notes
    assert checked("data.train=data/kodcode.zip", "data.eval=data/kodcode.zip")[0] == data
    recipe = load_recipe("glm4-kodcode", [])
    assert with_available_data(recipe, {recipe.data.train, recipe.data.eval}).data == recipe.data


def test_a_bad_row_stops_the_launch_unless_it_is_skipped_and_counted():
    write_rows(Path("train.jsonl"), [*ROWS, {"prompt": "p"}])
    assert "skip them with data.skip_bad_rows=true:\n  - line 9: no 'label'" in checked(*OWN_DATA)[1]
    data, problems, notes = checked(*OWN_DATA, "data.skip_bad_rows=true")
    assert (len(data["train"]), problems, "1 of 9 rows are bad" in notes) == (8, "", True)


def test_a_few_faulty_rows_are_only_reported():
    write_rows(Path("train.jsonl"), [*ROWS, {"prompt": "Anything.", "label": "def test_it():\n    assert True"}])
    _, problems, notes = checked(*OWN_DATA)
    assert (problems, "1 of 9 sampled rows" in notes, "empty_passes" in notes) == ("", True, True)


def test_references_that_fail_stop_nothing_since_training_does_not_use_them():
    write_rows(Path("train.jsonl"), [row | {"reference": "See chapter 3."} for row in ROWS])
    _, problems, notes = checked(*OWN_DATA)
    assert (problems, "8  reference_fails" in notes) == ("", True)


def test_labels_that_the_reward_cannot_run_stop_the_launch():
    write_rows(Path("train.jsonl"), ROWS)
    assert "On most of them stdio cannot tell" in checked(*OWN_DATA, "reward=stdio")[1]
    assert checked(*OWN_DATA, "reward=stdio", "data.audit_rows=0")[1] == ""


def test_every_prompt_is_measured_though_few_are_audited():
    write_rows(Path("train.jsonl"), [*ROWS, ROWS[0] | {"prompt": "f0 " * 52}, ROWS[1] | {"prompt": "f1 " * 53}])
    problems = checked(*OWN_DATA, "data.audit_rows=1")[1]
    assert ("1 of 10 prompts leave no room" in problems, "p1 with 53 tokens, over 52" in problems) == (True, True)
    assert checked(*OWN_DATA, "slime.rollout-max-prompt-len=52")[1] == ""


def test_a_curriculum_that_would_be_shuffled_or_cut_short_is_pointed_out():
    write_rows(Path("train.jsonl"), [row | {"metadata": {"curriculum_rank": n}} for n, row in enumerate(ROWS, 1)])
    assert "Set data.shuffle=false" in checked(*OWN_DATA)[2]
    in_order = (*OWN_DATA, "data.shuffle=false", "rollout.prompts=2")
    assert "ends after the first 6" in checked(*in_order, "train.steps=3")[2]
    assert checked(*in_order, "train.steps=4")[2] == ""


def test_doctor_prints_the_findings():
    write_rows(Path("train.jsonl"), [*ROWS, ROWS[0]])
    write_word_model(Path("model"), context=2100)
    assert "duplicate" in succeeded(run(*RL_TRAIN, "doctor", "quickstart", "model.path=model", *OWN_DATA)).stdout


def test_long_prompts_are_left_out_and_counted():
    write_rows(Path("train.jsonl"), [*ROWS, ROWS[0] | {"prompt": "word " * 200}])
    data, problems, notes = checked(*OWN_DATA, "data.max_prompt_tokens=100", "rollout.max_tokens=16")
    assert (len(data["train"]), problems) == (len(ROWS), "")
    assert "1 of 9 prompts are longer than data.max_prompt_tokens (100), and are left out." in notes
    assert "every prompt is longer than" in checked(*OWN_DATA, "data.max_prompt_tokens=1")[1]


def test_a_resumed_run_keeps_its_rows_until_the_tokenizer_is_back():
    write_rows(Path("train.jsonl"), [*ROWS, ROWS[0] | {"prompt": "word " * 200}])
    recipe = load_recipe("coder-kodcode", [*OWN_DATA, "run.dir=r", "data.max_prompt_tokens=100"])
    RunDir(recipe.run_dir).stage("train", staged := read_rows("train.jsonl")[1:])
    assert read_data(recipe, [], []) == {"train": staged}


def test_bundled_rows_that_stand_in_need_not_fill_a_step():
    recipe, problems = load_recipe("countdown-grpo", ["data.train=bundled:train", "data.eval="]), []
    read_data(recipe, problems, [], stands_in=True)
    assert problems == []
    read_data(recipe, problems, [])
    assert "fewer than rollout.prompts" in problems[0]


@pytest.mark.parametrize("label", [ROWS[0]["label"], "assert np.isclose(f0(), 1)"])
def test_wasm_leaves_out_the_few_rows_that_it_cannot_run_and_refuses_more(label):
    plain = [row | {"label": f"assert f{n % 8}() == 1", "id": f"a{n}"} for n, row in enumerate(ROWS * 5)]
    settings = (*OWN_DATA, "sandbox.backend=wasm", "data.audit_rows=0")
    write_rows(Path("train.jsonl"), [*plain, ROWS[0] | {"label": label}])
    data, problems, notes = checked(*settings)
    assert (len(data["train"]), problems) == (40, "")
    assert "1 of 41 rows cannot be graded, and are left out. The first is p0: the wasm backend cannot run" in notes
    assert len(checked(*settings, "reward=coderm")[0]["train"]) == 41

    write_rows(Path("train.jsonl"), [*plain[:10], ROWS[0] | {"label": label}])
    assert "1 of 11 rows cannot be graded" in checked(*settings)[1]
