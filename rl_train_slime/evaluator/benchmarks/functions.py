"""HumanEval and MBPP, with their own tests or with EvalPlus's."""

import re
from dataclasses import replace
from functools import partial

from rl_train_slime.data import prompts
from rl_train_slime.data.interface import fenced
from rl_train_slime.data.prepare.finishing import Unusable, finished_row
from rl_train_slime.data.reading import Record
from rl_train_slime.data.rows import Messages, as_messages
from rl_train_slime.data.sources import humaneval, mbpp
from rl_train_slime.data.sources.source import Hub, Problem
from rl_train_slime.errors import UserError
from rl_train_slime.evaluator.benchmarks import evalplus
from rl_train_slime.evaluator.benchmarks.contract import Benchmark, Task

_COLUMNS = ("task_id", "prompt", "text", "test", "test_list")
_LOOP_OVER_INPUTS = re.compile(r"^ *for i, .* in enumerate\((?:zip\()?inputs\b", re.MULTILINE)
_EVALPLUS_LIMITS = ("sandbox.cpu_seconds=60", "sandbox.memory_mb=4096")


def _humaneval(record: Record, *, plus: bool) -> tuple[Task, str]:
    name, start = record.word("task_id"), record.text("prompt")
    record.need("task_id")
    if evalplus.is_release(record):
        if name.lower().startswith("mbpp"):
            raise UserError(f"{record.file} holds MBPP's problems. Name the benchmark mbpp or mbpp+.")
        label = evalplus.label_of(record, plus=plus)
    else:
        if bool(_LOOP_OVER_INPUTS.search(record.text("test"))) != plus:
            raise _other_tests(record, "humaneval", plus=plus)
        label = evalplus.repaired(humaneval.HUMANEVAL.convert(record, humaneval.HUMANEVAL.columns).label)
    return Task(name, _asking_for(start), start), label


def _mbpp(record: Record, *, plus: bool) -> tuple[Task, str]:
    number = record.word("task_id").rpartition("/")[2]
    if not number.isdecimal() or record.word("task_id").lower().startswith("humaneval"):
        raise ValueError("'task_id' must be a number, or such as Mbpp/2")
    group = "test split" if int(number) in mbpp.BENCHMARK_TASKS else "other splits"
    task = Task(f"Mbpp/{int(number)}", [], group=group)
    if evalplus.is_release(record):
        label = evalplus.label_of(record, plus=plus, mbpp_task=int(number))
        return replace(task, prompt=_asking_for(record.text("prompt"))), label
    problem = mbpp.MBPP.convert(record, mbpp.MBPP.columns)
    task = replace(task, prompt=_prepared_prompt(problem))
    if not plus:
        return task, problem.label
    if not _LOOP_OVER_INPUTS.search(script := record.optional_text("test")):
        raise _other_tests(record, "mbpp", plus=plus)
    return task, evalplus.label_of_script(script, int(number))


def _asking_for(code: str) -> Messages:
    return as_messages(f"{fenced(code)}\n\n{prompts.ANSWER}")


def _prepared_prompt(problem: Problem) -> Messages:
    try:
        return as_messages(finished_row(problem, is_code=True)["prompt"])
    except Unusable as reason:
        raise ValueError(str(reason)) from None


def _other_tests(record: Record, name: str, *, plus: bool) -> UserError:
    """One would otherwise be reported under the other's name."""
    if plus:
        return UserError(f"{record.place} lacks EvalPlus's tests. Name the benchmark {name}, or use EvalPlus's file.")
    return UserError(f"{record.place} has only EvalPlus's tests. Name the benchmark {name}+.")


HUMANEVAL = Benchmark("humaneval", _COLUMNS, partial(_humaneval, plus=False), "kodcode", humaneval.HUMANEVAL.hub)
MBPP = Benchmark(
    "mbpp", _COLUMNS, partial(_mbpp, plus=False), "kodcode", Hub("google-research-datasets/mbpp", "full", ("test",))
)
HUMANEVAL_PLUS = Benchmark(
    "humaneval+",
    _COLUMNS,
    partial(_humaneval, plus=True),
    "kodcode",
    Hub("evalplus/humanevalplus"),
    settings=_EVALPLUS_LIMITS,
)
MBPP_PLUS = Benchmark(
    "mbpp+", _COLUMNS, partial(_mbpp, plus=True), "kodcode", Hub("evalplus/mbppplus"), settings=_EVALPLUS_LIMITS
)
