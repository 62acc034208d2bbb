"""TRL's trainer, with answers that have no reward left out of the whole loss.

TRL keeps such an answer out of its group's mean and standard deviation. Its tokens would still count in the KL and
entropy terms, and the answer itself in the number that the loss is divided by.
"""

import logging
from typing import Any

from trl import GRPOTrainer

# This warning prints the answer's prompt, tests and tokens, but not the cause, which we report.
logging.getLogger(GRPOTrainer.__module__).addFilter(
    lambda record: not str(record.msg).startswith("All reward functions returned None")
)


class FaultAwareTrainer(GRPOTrainer):
    entropy_coef: float

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        rewards = super()._calculate_rewards(*args, **kwargs)
        self._graded = ~rewards.isnan().all(dim=1)  # For every process's answers, in rank order.
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        mine = self._graded.view(self.accelerator.num_processes, -1)[self.accelerator.process_index]
        batch["completion_mask"] = batch["completion_mask"] * mine.unsqueeze(1)
        return batch

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        # TRL's entropy bonus is a mean over the tokens that are left, so a micro-batch with fewer must weigh less.
        coefficient = self.entropy_coef
        self.entropy_coef *= inputs["completion_mask"].any(dim=1).float().mean().item()
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.entropy_coef = coefficient
        return loss * (len(self._graded) / max(1, int(self._graded.sum())))
