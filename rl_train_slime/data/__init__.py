"""Training rows: reading them, and the problems that ship with the package."""
