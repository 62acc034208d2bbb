"""What the reader refuses. docs/data.md states them for users."""

ROW_CHARACTERS = 64 << 20
NESTING = 200
INTEGER_DIGITS = 100_000
"""Contest problems have answers longer than Python's own limit, and parsing one takes quadratic time."""
FILES = 100_000
ARCHIVES_WITHIN_ARCHIVES = 3
EXPANSION = 500
"""Even a file that repeats one row unpacks to less than this many times its size."""
EXPANSION_FLOOR_BYTES = 128 << 20
