"""The local engine: TRL's GRPO on this machine's CPU or GPUs."""
