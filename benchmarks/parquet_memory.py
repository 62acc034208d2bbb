"""Peak memory of reading parquet files whose rows are large.

Usage: python benchmarks/parquet_memory.py [--folder DIR]
It needs Linux, and 6 GB of memory to write the largest file. It exits 1 if a file cannot be read, or if 256 rows in
small pages take over 1.5 times the memory of 2.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from prepare_data import measured

MAX_RATIO = 1.5
MEGABYTE = 1_000_000
SMALL_PAGES = {"write_batch_size": 1, "use_dictionary": False}
READ = """
import sys
from pathlib import Path
from rl_train_slime.data.reading import read_records
assert sum(1 for _ in read_records(Path(sys.argv[1]), ["prompt"])) == int(sys.argv[2])
"""


def megabytes_to_read(file: Path, rows: int, row_megabytes: int, **options: Any) -> float:
    """For one row group, whose large values are in a nested column."""
    texts = (f"{number:10}" * (row_megabytes * MEGABYTE // 10) for number in range(rows))
    chunks = [pyarrow.array([[{"role": "user", "content": text}]]) for text in texts]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": pyarrow.chunked_array(chunks)}), file, **options)
    return measured(sys.executable, "-c", READ, file, rows).megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="Where the files go. By default the temporary folder.")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as root:
        file, misses = Path(root, "rows.parquet"), []
        for rows, size in ((256, 2), (128, 17)):
            few, many = (megabytes_to_read(file, count, size, **SMALL_PAGES) for count in (2, rows))
            print(f"Rows of {size} MB: {few:.0f} MB for 2, {many:.0f} MB for {rows}, {many / few:.2f} times as much")
            misses += [f"{rows} rows of {size} MB"] * (many > MAX_RATIO * few)
    sys.exit(f"Over {MAX_RATIO} times the memory: {'; '.join(misses)}." if misses else 0)


if __name__ == "__main__":
    main()
