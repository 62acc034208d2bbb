import asyncio
from types import SimpleNamespace

import code_reward_kodcode
import code_reward_oci
import pytest

from rl_train_slime.engines.slime import hooks
from rl_train_slime.recipes import load_recipe
from rl_train_slime.rewards import GraderFault
from rl_train_slime.runs import RUN_DIR_VARIABLE, RunDir

PYTEST_LABEL = "from solution import f\ndef test_a():\n    assert f(1) == 1\ndef test_b():\n    assert f(-1) == -1\n"
WITHOUT_TRAINER_HOOK = SimpleNamespace(custom_megatron_init_path=None)


def sample(body, label=PYTEST_LABEL, thinking="", group=0):
    response = f"{thinking}```python\ndef f(x):\n    {body}\n```<|im_end|>"
    return SimpleNamespace(
        prompt=body, response=response, label=label, metadata={}, group_index=group, response_length=9
    )


def graded(function, samples):
    for each, reward in zip(samples, asyncio.run(function(None, samples)), strict=True):
        each.reward = reward
    return samples


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(hooks, "_steps_done", 0)
    graders = []
    make = hooks._grader.__wrapped__
    monkeypatch.setattr(hooks, "_grader", lambda *args: graders.append(make(*args)) or graders[-1])
    yield
    hooks._recipe.cache_clear()
    for grader in graders:
        grader.close()


@pytest.fixture
def start_run(tmp_path, monkeypatch):
    def start(*overrides):
        RunDir(tmp_path).write_recipe(load_recipe("glm4-kodcode", overrides))
        monkeypatch.setenv(RUN_DIR_VARIABLE, str(tmp_path))
        return RunDir(tmp_path)

    return start


def test_one_sample_gives_a_number_and_a_list_gives_a_list():
    assert asyncio.run(code_reward_kodcode.tests_rm(None, sample("return abs(x)"))) == 0.5
    assert asyncio.run(code_reward_kodcode.tests_rm(None, [sample("return x"), sample("return 0")])) == [1, 0]


def test_oci_needs_the_end_of_thinking():
    samples = [sample("return x", ["assert f(1) == 1"], thinking) for thinking in ("</think>", "")]
    assert asyncio.run(code_reward_oci.tests_rm(None, samples)) == [1, -1]


def test_the_event_loop_runs_while_the_recipes_limit_ends_an_endless_answer(start_run):
    start_run("sandbox.cpu_seconds=1")

    async def count_turns():
        grading, turns = asyncio.create_task(code_reward_kodcode.tests_rm(None, sample("while True: pass"))), 0
        while not grading.done():
            await asyncio.sleep(0.001)
            turns += 1
        return grading.result(), turns

    reward, turns = asyncio.run(count_turns())
    assert reward == -1
    assert turns > 3


def test_a_failing_grader_stops_the_run_instead_of_scoring(start_run):
    start_run("reward=math:sqrt")
    with pytest.raises(GraderFault, match="TypeError"):
        asyncio.run(hooks.recipe_rm(None, sample("return x")))


def test_steps_and_evaluations_are_recorded(start_run):
    run = start_run()
    samples = graded(code_reward_kodcode.tests_rm, [sample("return x"), sample("return 0")])
    for_wandb = {}
    assert hooks.record_evaluation(0, None, {"held_out": {"samples": samples}}, None) is False
    assert hooks.record_rollout(0, WITHOUT_TRAINER_HOOK, samples, for_wandb, 1.5) is False
    hooks.record_evaluation(0, None, {"held_out": {"samples": samples[:1]}}, None)
    assert [(result.step, result.pass_rate) for result in run.evaluations()] == [(0, 0.5), (1, 1.0)]
    assert [(row["step"], row["reward"]) for row in run.metrics()] == [(1, 0.5)]
    assert for_wandb["grader/status/passed"] == 0.5


def test_the_pass_rate_comes_from_tests_whatever_the_training_reward(start_run, tmp_path, monkeypatch):
    (tmp_path / "flatterer.py").write_text("def score(prompt, response, label):\n    return 4.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = start_run("reward=flatterer:score", "eval.reward=kodcode")
    samples = graded(hooks.recipe_rm, [sample("return x"), sample("return 0")])
    hooks.record_evaluation(0, None, {"held_out": {"samples": samples}}, None)
    assert run.evaluations()[0].pass_rate == 0.5
