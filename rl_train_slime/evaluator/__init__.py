"""`rl-train eval`: a model's pass rate on a benchmark."""
