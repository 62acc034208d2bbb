"""The local engine's trainer process. It is started by the launcher, on a prepared run directory."""

import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from rl_train_slime.engines.faults import FaultTally, describe_faults
from rl_train_slime.engines.grading import grader_for
from rl_train_slime.engines.local.config import grpo_settings
from rl_train_slime.engines.local.grading import gathered, grade_together
from rl_train_slime.engines.local.held_out import evaluate_held_out, templated
from rl_train_slime.engines.local.plan import checkpoint_folder, saved_step
from rl_train_slime.engines.local.trainer import FaultAwareTrainer
from rl_train_slime.evaluation.gaming import describe_last
from rl_train_slime.evaluation.statistics import step_metrics
from rl_train_slime.recipes import Recipe
from rl_train_slime.rewards import Answer, Grader, GraderFault
from rl_train_slime.rewards.catalogue import MODEL_REWARD
from rl_train_slime.runs import RunDir


class Session(transformers.TrainerCallback):
    """Gives TRL its rewards, and records each step and evaluation in the run directory."""

    def __init__(self, run: RunDir, recipe: Recipe, grader: Grader, model: str, on_gpu: bool) -> None:
        self.run, self.recipe, self.grader = run, recipe, grader
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self.tally = FaultTally.of(recipe)
        self.rollout: dict[str, float | None] = {}
        self.optimizer_logs: list[dict[str, float]] = []
        self.step_started = time.monotonic()
        self.trainer = self._build_trainer(model, on_gpu)

    def _build_trainer(self, model: str, on_gpu: bool) -> Any:
        rows = self.run.rows("train")
        data = [{"prompt": row.prompt, "text": templated(self.tokenizer, row), "label": row.label} for row in rows]
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        rank = self.recipe.local.lora_rank
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        transformers.set_seed(self.recipe.run.seed)  # LoRA's weights are drawn before TRL sets its seed.
        trainer = FaultAwareTrainer(
            model=model,
            processing_class=self.tokenizer,
            reward_funcs=self.reward,
            args=GRPOConfig(**grpo_settings(self.recipe, self.run, processes=processes, on_gpu=on_gpu, bf16=bf16)),
            train_dataset=Dataset.from_list(data),
            peft_config=lora if rank else None,
            callbacks=[self],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def reward(
        self,
        text: list[str],
        completion_ids: list[list[int]],
        label: list[str],
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        # Decoded here because TRL's own text can leave out the thinking, which rewards look at.
        responses = [self.tokenizer.decode(tokens) for tokens in completion_ids]
        answers = [Answer(*parts) for parts in zip(text, responses, label, strict=True)]
        # Gathering waits for every process, so that a slower one's generation is not timed as grading.
        lengths = gathered([len(tokens) for tokens in completion_ids])
        started = time.monotonic()
        everyone = grade_together(self.grader, answers, self.tally)
        groups = [number // self.recipe.rollout.samples for number in range(len(everyone))]
        metrics = step_metrics(everyone, groups) | {"grading_seconds": time.monotonic() - started}
        for name, value in metrics.items():
            if value is not None:
                log_metric(f"grader/{name}", value)
        if faults := describe_faults(everyone):
            self.trainer.accelerator.print(faults)
        self.rollout = metrics | {"response_tokens": fmean(lengths)}
        first = self.trainer.accelerator.process_index * len(answers)
        return [verdict.reward for verdict in everyone[first : first + len(answers)]]

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "grad_norm" not in logs:
            return
        self.optimizer_logs.append(logs)
        step, partway = divmod(state.global_step, self.recipe.train.optimizer_steps)
        if partway:
            return
        self._record_step(step)
        if step % self.recipe.eval_every == 0 and step < self.recipe.steps:
            self.evaluate(step)
        self.optimizer_logs, self.step_started = [], time.monotonic()

    def _record_step(self, step: int) -> None:
        if not self.trainer.is_world_process_zero():
            return
        seconds = time.monotonic() - self.step_started
        averages = {key: fmean(logs[key] for logs in self.optimizer_logs) for key in ("loss", "grad_norm")}
        self.run.add_metrics({"step": step, **self.rollout, **averages, "seconds": seconds})
        reward = "none" if self.rollout["reward"] is None else f"{self.rollout['reward']:+.2f}"
        parts = "".join(f"{name} {value:+.2f}  " for name, value in self.rollout.items() if name.startswith("reward/"))
        tests = f"passed {self.rollout['status/passed']:4.0%}  no answer {self.rollout['status/no_answer']:4.0%}  "
        print(
            f"step {step}/{self.recipe.steps}  reward {reward}  "
            f"{parts}{'' if self.recipe.reward == MODEL_REWARD else tests}"  # A reward model knows of neither.
            f"{seconds:.0f} s, about {seconds * (self.recipe.steps - step) / 60:.1f} min left"
        )

    def evaluate(self, step: int) -> None:
        if not self.recipe.data.eval:
            return
        rows = self.run.rows("eval")
        self.trainer.accelerator.print(f"Evaluating on {len(rows)} held-out problems...")
        result = evaluate_held_out(self.trainer, self.recipe, rows, step, self.tally)
        if self.trainer.is_world_process_zero():
            self.run.add_evaluation(result)
            print(describe_last(self.run.evaluations()))

    def train(self) -> None:
        start = saved_step(self.recipe, self.run)
        if start == 0:
            self.evaluate(0)
        self.step_started = time.monotonic()
        resume = str(checkpoint_folder(self.recipe, self.run, start)) if start else None
        if start < self.recipe.steps:
            self.trainer.train(resume_from_checkpoint=resume)
        else:
            # Stopped after its last save. Asked to resume from there, the trainer would take one step too many.
            self.trainer._load_from_checkpoint(resume)
        self._save_model()
        if all(result.step != self.recipe.steps for result in self.run.evaluations()):
            self.evaluate(self.recipe.steps)

    def _save_model(self) -> None:
        partial = self.run.model.with_name(".model.partial")
        self.trainer.model.config.use_cache = True  # Training turns it off, which would slow every later use.
        self.trainer.save_model(str(partial))
        if self.trainer.is_world_process_zero():
            shutil.rmtree(self.run.model, ignore_errors=True)
            partial.rename(self.run.model)


def main(run_dir: str, model: str, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("This machine has a GPU, but torch cannot use it. Install a CUDA build, or set local.device=cpu.")
    transformers.logging.disable_progress_bar()
    run = RunDir(Path(run_dir))
    recipe = run.read_recipe()
    try:
        with grader_for(recipe, recipe.reward, int(os.environ.get("WORLD_SIZE", "1"))) as grader:
            Session(run, recipe, grader, model, on_gpu=device == "cuda").train()
    except GraderFault as fault:
        run.note_stop(str(fault))
        sys.exit(1)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
