"""Train code models with reinforcement learning, on slime or on one machine."""
