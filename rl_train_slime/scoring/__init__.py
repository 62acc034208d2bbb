"""Grades answers that come from outside our engines. `command` is `rl-train score`."""
