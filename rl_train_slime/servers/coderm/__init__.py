"""The reward model's server. Only `model` and `packing` import torch."""
