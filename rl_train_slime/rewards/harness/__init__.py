"""The code that runs inside the sandbox. It executes the answer, so the grader's own process never imports it."""
