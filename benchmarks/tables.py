"""Writes a table to a file, a row at a time."""

import csv
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import journal


def csv_rows(path: Path | None, header: Sequence[str]) -> Callable[[Sequence[str]], None]:
    """A function that adds a row. A process that resumes a stage keeps the rows that are there."""

    def write(row: Sequence[str], mode: str = "a") -> None:
        with (path or Path(os.devnull)).open(mode, newline="") as file:
            csv.writer(file).writerow(row)

    if not journal.begun():
        write(header, "w")
    return write
