"""The slime engine: its flags, the checks on them, and the hooks that run inside it."""
