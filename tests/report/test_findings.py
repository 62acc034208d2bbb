import json

import pytest
from support import RL_TRAIN, run, succeeded, write_rows

from rl_train_slime.runs import RunDir


def test_the_command_writes_into_the_first_folder_and_warns_in_the_terminal(make_run):
    gamed = make_run("rm", "reward=coderm", passes={0: 400, 40: 250})
    honest = make_run("test", passes={0: 400, 40: 550})
    printed = succeeded(run(*RL_TRAIN, "report", "rm", "test")).stdout
    assert printed.count("Warning") == 1
    for text in (printed, (gamed.path / "report.html").read_text()):
        assert "but the held-out pass rate fell: 40.0% to 25.0%" in text
        assert "test reached 55.0% and rm 25.0%: +30.0 points (95% interval +25.8 to +34.0). test is ahead." in text
    assert not (honest.path / "report.html").exists()


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ({0: 400, 40: 550}, "Better. The held-out pass rate went from 40.0% at step 0 to 55.0% at step 40: +15.0"),
        ({0: 400, 40: 300}, "Worse."),
        ({0: 400, 40: 420}, "No clear change."),
        ({0: 400}, "Not measured. The only held-out pass rate is 40.0% (95% interval 37.0% to 43.1%)"),
        ({}, "Not measured. There is no held-out evaluation"),
    ],
)
def test_the_verdict_follows_the_interval(make_run, report, passes, expected):
    page = report(make_run(rise=0, passes=passes))
    assert f"run: {expected}" in page.terminal
    assert "The training reward showed no clear change" in page.text
    assert "Warning" not in page.text


def test_a_gain_is_split_into_format_and_code_and_the_peak_is_named(make_run, report):
    trained = make_run()
    rates = [(0, 0.1, 0.2, 0.5), (20, 0.5, 1, 0.5), (30, 0.48, 0.8, 0.6)]
    keys = ("step", "pass_rate", "answered", "pass_rate_when_answered")
    rows = [dict(zip(keys, row, strict=True), answers=99, low=row[1] - 0.1, high=row[1] + 0.1) for row in rates]
    write_rows(trained.evaluations_file, rows)
    text = report(trained).text
    assert "(20% of answers, then 80%) explains +33.0 points, and the code inside it +5.0." in text
    assert "50.0%, at step 20, which is within noise of the last" in text
    assert "Training went on for 10 steps after the last evaluation." in text


def test_a_summarys_bare_rates_are_used_without_claiming_an_interval(make_run, report):
    trained = make_run()
    trained.summary_file.write_text(json.dumps({"eval_before": 0.4, "eval_after": 0.3}))
    terminal = report(trained).terminal
    assert "stored no intervals" in terminal
    assert "but the held-out pass rate did not: 40.0% to 30.0%" in terminal


def test_runs_on_other_problems_are_not_ranked_and_other_sampling_is_pointed_out(make_run, report):
    runs = [make_run(*words, passes={40: 300}) for words in (["a"], ["b"], ["c", "eval.top_p=0.5"])]
    for each, label in zip(runs, "xyx", strict=True):
        each.data_file("eval").parent.mkdir()
        write_rows(each.data_file("eval"), [{"prompt": "p", "label": label}])
    terminal = report(*runs).terminal
    assert "b and a have different held-out problems" in terminal
    assert "Neither is clearly ahead. They were evaluated with different eval.top_p." in terminal


def test_trouble_in_training_is_warned_of(make_run, report):
    troubled = make_run(steps=4, metrics={"faults": 2, "no_signal": 1, "truncated": 0.75, "grad_norm": None})
    troubled.note_stop("The grader is dead.")
    terminal = report(troubled).terminal
    assert "Stopped at step 4 of 10" in terminal
    for words in ("The grader is dead.", "on 8 answers", "100% of groups", "75% of answers", "not finite at 4 steps"):
        assert words in terminal


def test_steps_and_rewards_are_enough(tmp_path, report):
    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "reward": 0.25}])
    page = report(RunDir(tmp_path))
    assert list(page.charts) == ["Reward"]
    assert page.lines("Reward")[0]["mode"] == "lines+markers"
    for words in ("too few steps to show a trend", "Not recorded: statuses", "No answers were saved", "no recipe.json"):
        assert words in page.text
