"""Check a plan, and run it."""
