"""Sample and grade answers to the held-out problems."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from rl_train_slime.data.rows import Row
from rl_train_slime.engines.faults import FaultTally, describe_faults
from rl_train_slime.engines.grading import grader_for
from rl_train_slime.engines.local.grading import gathered, grade_together
from rl_train_slime.engines.rollouts import held_out_result
from rl_train_slime.engines.tokens import templated, until_end
from rl_train_slime.evaluation.saved_answers import Sampled, SavedAnswer, some_groups
from rl_train_slime.evaluation.statistics import Evaluation, with_model_reward
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Answer, Verdict
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.rewards.mix import parts_of

# Generation is far cheaper a sample in large batches, and short answers leave room for them.
BATCH_TOKENS = 4096


def evaluate_held_out(
    trainer: Any, recipe: Recipe, rows: list[Row], step: int, tally: FaultTally
) -> tuple[Evaluation, list[SavedAnswer]]:
    accelerator, tokenizer = trainer.accelerator, trainer.processing_class
    everyone = list(enumerate(rows)) * recipe.eval.samples
    mine = everyone[accelerator.process_index :: accelerator.num_processes]
    prompts = [templated(tokenizer, row) for _, row in mine]
    token_ids = _sample(trainer, recipe, [row for _, row in mine])
    answers = [
        Answer(prompt, tokenizer.decode(ids), row.label)
        for prompt, ids, (_, row) in zip(prompts, token_ids, mine, strict=True)
    ]

    @functools.cache
    def graded_by(reward: str) -> list[Verdict]:
        with grader_for(recipe, reward, accelerator.num_processes) as grader:
            verdicts = grade_together(grader, answers, tally)
        if faults := describe_faults(verdicts):
            accelerator.print(faults)
        return verdicts

    drawn = gathered(list(zip((number for number, _ in mine), answers, token_ids, strict=True)))
    verdicts = graded_by(recipe.eval_reward)
    result = held_out_result(recipe, step, verdicts, [rows[number] for number, _, _ in drawn])
    if MODEL_REWARD in parts_of(recipe.reward):
        result = with_model_reward(result, verdicts, graded_by(recipe.reward))
    sampled = [
        Sampled(number, answer, verdict, len(ids), ids[-1] not in trainer.eos_token_ids)
        for (number, answer, ids), verdict in zip(drawn, verdicts, strict=True)
    ]
    return result, some_groups(sampled, recipe.eval.saved_prompts)


def _sample(trainer: Any, recipe: Recipe, rows: list[Row]) -> list[list[int]]:
    device = trainer.accelerator.device
    # The same random numbers at every evaluation, and none taken from training's.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
        torch.manual_seed(recipe.run.seed + trainer.accelerator.process_index)
        if trainer.use_vllm:
            with _numpy_seeded(torch.initial_seed()):
                return list(trainer.sample_with_vllm([row.prompt for row in rows], recipe.eval.top_p))
        return _sample_in_batches(trainer, recipe, [templated(trainer.processing_class, row) for row in rows])


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """vLLM takes each request's seed from numpy's global generator."""
    before = np.random.get_state()
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        np.random.set_state(before)


def _sample_in_batches(trainer: Any, recipe: Recipe, prompts: list[str]) -> list[list[int]]:
    model = trainer.accelerator.unwrap_model(trainer.model)
    size = max(recipe.answers_per_step // trainer.accelerator.num_processes, BATCH_TOKENS // recipe.rollout.max_tokens)
    size, was_training = min(size, recipe.local.generation_batch), model.training
    model.eval()
    batches = (prompts[start : start + size] for start in range(0, len(prompts), size))
    responses = [response for batch in batches for response in _generate(trainer, model, recipe, batch)]
    model.train(was_training)
    return responses


def _generate(trainer: Any, model: Any, recipe: Recipe, prompts: list[str]) -> list[list[int]]:
    tokenizer = trainer.processing_class
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left", add_special_tokens=False)
    settings = GenerationConfig(**trainer.generation_kwargs | {"top_p": recipe.eval.top_p, "use_cache": True})
    tokens = model.generate(
        input_ids=inputs["input_ids"].to(model.device),
        attention_mask=inputs["attention_mask"].to(model.device),
        generation_config=settings,
    )
    return [until_end(row, trainer.eos_token_ids) for row in tokens[:, inputs["input_ids"].shape[1] :].tolist()]
