"""Runs untrusted Python in a confined child of a warm fork server.

It does not hide file names and sizes from that code, nor defend against a flaw in the kernel. The `seccomp` backend
does not hide file contents either. docs/rewards.md has the full list.
"""

from rl_train_slime.sandbox.client import Sandbox
from rl_train_slime.sandbox.contract import BACKENDS, Ending, Limits, Outcome, SandboxFault, Send, Serve
from rl_train_slime.sandbox.probe import check_backend

__all__ = ["BACKENDS", "Ending", "Limits", "Outcome", "Sandbox", "SandboxFault", "Send", "Serve", "check_backend"]
