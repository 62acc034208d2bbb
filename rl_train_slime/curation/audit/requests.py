"""Finds prompts that never ask for the marks which their reward reads. A model would have to guess them."""

from rl_train_slime.curation.audit.faults import Fault, Findings

_MARKS: dict[str, list[tuple[str, ...]]] = {
    "acecode": [("<answer>",)],
    "coder1": [("<think>", "<answer>")],
    "countdown": [("<answer>",), ("\\boxed",)],
    "exact": [("<answer>",)],
    "gsm8k": [("####",)],
    "math": [("boxed",)],
    "truthrl": [("boxed",)],
}
"""For each reward, the sets of marks of which any one will do."""


def form_findings(prompt: str, reward: str | None) -> Findings:
    choices = _MARKS.get(reward or "")
    if not choices or any(all(mark in prompt for mark in marks) for marks in choices):
        return {}
    return {Fault.FORM_UNASKED: f"{reward} needs {' and '.join(choices[0])}; ask in the prompt or data.system_prompt"}
