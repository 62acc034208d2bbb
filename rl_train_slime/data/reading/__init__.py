"""The one reader of tables: JSONL, JSON, CSV and parquet, alone or in gzip files, zips and folders."""

from rl_train_slime.data.reading.records import BadRow, Record, json_line
from rl_train_slime.data.reading.tables import OnBadRow, is_pipe, parse_records, parse_table, read_records

__all__ = ["BadRow", "OnBadRow", "Record", "is_pipe", "json_line", "parse_records", "parse_table", "read_records"]
