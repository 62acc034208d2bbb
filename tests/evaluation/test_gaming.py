from dataclasses import replace

import pytest

from rl_train_slime.evaluation.gaming import describe_last, gaming_warning
from rl_train_slime.evaluation.statistics import evaluate, step_metrics, with_model_reward
from rl_train_slime.rewards import Status, Verdict
from rl_train_slime.rewards.thinking import UNFINISHED

PASSED, FAILED, ERROR = Verdict(1, Status.PASSED), Verdict(0, Status.FAILED), Verdict(None, Status.ERROR)


def result(step, passes, score):
    tested = [PASSED] * passes + [FAILED] * (200 - passes)
    return with_model_reward(evaluate(step, tested, range(200)), tested, [Verdict.of_score(score)] * 200)


def mixed(score):
    return Verdict(9, Status.PASSED, parts={"kodcode": 1, "coderm": score})


@pytest.mark.parametrize("verdict", [Verdict.of_score, mixed])
def test_the_models_reward_is_split_by_what_the_tests_say(verdict):
    tested = [PASSED, FAILED, FAILED, ERROR, PASSED, FAILED]
    unfinished = replace(verdict(-4), status=Status.NO_ANSWER, detail=UNFINISHED)
    rewarded = [*map(verdict, (0.9, 0.2, 0.4, 4)), ERROR, unfinished]
    both = with_model_reward(evaluate(3, tested, range(6)), tested, rewarded)
    assert describe_last([both]).endswith(
        "the model's reward: 0.500 over 3 answers (passing answers 0.900, the others 0.300)"
    )


def test_a_rising_reward_with_a_falling_pass_rate_is_called_out():
    evaluations = [result(0, 80, 0.4), result(10, 120, 0.6), result(20, 70, 0.9)]
    warning = gaming_warning(evaluations)
    assert "step 10 to 20 the model's reward rose from 0.600 to 0.900" in warning
    assert "fell from 60.0% to 35.0%" in warning
    assert describe_last(evaluations).endswith(warning)


@pytest.mark.parametrize("last", [result(10, 140, 0.9), result(10, 105, 0.9), result(10, 40, 0.1)])
def test_progress_noise_and_plain_decline_are_not(last):
    assert gaming_warning([result(0, 120, 0.5), last]) is None
    assert gaming_warning([]) is None


def test_each_part_of_a_mix_is_in_a_steps_row():
    row = step_metrics([mixed(1), mixed(2), ERROR], "aab")
    assert (row["reward"], row["reward/kodcode"], row["reward/coderm"]) == (9, 1, 1.5)
