"""Hugging Face and Megatron checkpoints, turned into each other a block at a time, with neither torch nor Megatron."""
