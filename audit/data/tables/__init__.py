"""The one reader of tables, for files as people really save them, and the one writer."""

from dpaudit.audit.data.tables.reading import read_arrays, read_table
from dpaudit.audit.data.tables.table import Table
from dpaudit.audit.data.tables.writing import write_csv

__all__ = ["Table", "read_arrays", "read_table", "write_csv"]
