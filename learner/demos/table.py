"""Reads the numbers of a CSV or Parquet file, through DuckDB."""

import contextlib
import glob
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from learner.demos import roles
from learner.replay import capacity
from paramserver.core.arrays import Array
from paramserver.core.errors import InputError
from paramserver.core.system import extras, resources

_TEXT, _PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_PIECE_NUMBERS, _SAMPLE_ROWS, _SAMPLE_BYTES = 500_000, 100_000, 2**20
# DuckDB keeps the rest on disk. It may fetch no extension, and so reads only local files.
_CONFIG: Any = {"memory_limit": "160MB", "threads": 1, "autoinstall_known_extensions": False}
_BYTES_PER_COLUMN = 2**20
# A table is sorted if fewer of its first rows follow the row before in time.
_IN_ORDER = 0.75
_DATES = "['%d.%m.%Y %H:%M:%S', '%d.%m.%Y %H:%M', '%d.%m.%Y']"
_NOT_READ = "paramserver cannot read: "


class TableError(InputError):
    """Its text names the file."""


def is_table(path: str) -> bool:
    return Path(path).suffix.lower() in (*_TEXT, *_PARQUET, *_SPREADSHEETS)


def require_room(paths: Iterable[str], row_bytes: int) -> None:
    """It looks only at the start of each file."""
    rows, ram = sum(map(_estimated_rows, paths)), resources.ram()
    if rows > (fitting := capacity.rows_that_fit(row_bytes, ram)):
        raise TableError(
            f"demos has about {rows:,} rows, which need {rows * row_bytes / 2**30:,.1f} GiB, and "
            f"this job may use {ram / 2**30:.1f} GiB. Keep at most "
            f"{capacity.rounded_down(fitting):,} rows, or give the job more memory."
        )


def _estimated_rows(path: str) -> int:
    with _connected(path) as database:
        if Path(path).suffix.lower() in _PARQUET:
            return int(database.read_parquet(_literal(path)).count("*").fetchall()[0][0])
        with open(path, "rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        return Path(path).stat().st_size * len(sample.splitlines()) // max(len(sample), 1)


def _literal(path: str) -> str:
    """DuckDB takes a path for a pattern."""
    return glob.escape(str(Path(path).absolute()))


@contextlib.contextmanager
def _connected(path: str) -> Iterator[Any]:
    if Path(path).suffix.lower() in _SPREADSHEETS:
        raise TableError(f"{path} is a spreadsheet. Save it as CSV.")
    if not Path(path).is_file():
        raise TableError(f"there is no file {path}. Check the path.")
    if not Path(path).stat().st_size:
        raise TableError(f"{path} is empty. Check the file.")
    try:
        import duckdb
    except ImportError:
        raise TableError(f"{path} needs DuckDB. {extras.install_extra('tables')}") from None
    try:
        with (
            tempfile.TemporaryDirectory(prefix="paramserver-") as folder,
            duckdb.connect(f"{folder}/table.db", config=_CONFIG) as database,
        ):
            database.execute("SET enable_progress_bar = false")
            yield database
    except (duckdb.Error, OSError, UnicodeError) as error:
        raise TableError(_explained(path, str(error))) from None


def _explained(path: str, error: str) -> str:
    if _NOT_READ in error:
        cell = error.partition(_NOT_READ)[2].partition("\n")[0][:200]
        return (
            f"in {path}, the column {cell}. Write numbers without units or thousands separators, "
            "with a decimal comma only between semicolons, and times as 2026-01-31 12:00:00."
        )
    cause = " ".join(re.split("\n\n|Possible |The search space", error)[0].split())[:300]
    return (
        f"cannot read {path} ({cause}). Save it as Parquet or as CSV in UTF-8, with one header, "
        "as many cells in each row, and one kind of line end."
    )


class Table:
    """`columns` names those of each role. In `pieces`, they lie side by side in that order."""

    def __init__(self, database: Any, path: str, given: roles.Roles) -> None:
        self._database, self.path, self._has_decimal_comma = database, path, False
        is_parquet = Path(path).suffix.lower() in _PARQUET
        names, cells = self._parquet() if is_parquet else self._text()
        try:
            self.columns = roles.find(names, given)
        except InputError as error:
            raise TableError(f"{path} {error}") from None
        wanted = [(role, name) for role, own in self.columns.items() for name in own]
        self.names = [name for _, name in wanted]
        self._cells = [(role, cells[names.index(name)]) for role, name in wanted]
        limit = 160 * 2**20 + _BYTES_PER_COLUMN * len(names) * (len(names) > 16) * 4
        database.execute(f"SET memory_limit = '{limit}B'")

    def _parquet(self) -> tuple[list[str], list[str]]:
        """Each column's name, and its SQL. A column of lists counts as one for each entry."""
        file = self._database.read_parquet(_literal(self.path), hive_partitioning=False)
        file.create_view("file")
        names, cells = [], []
        has_lists = any("[" in str(kind) for kind in file.types)
        row = next(iter(file.limit(1).fetchall()), None) if has_lists else None
        for place, name in enumerate(file.columns):
            if row and isinstance(row[place], list | tuple):
                names += [f"{name}[{i}]" for i in range(len(row[place]))]
                cells += [f"(#{place + 1})[{i + 1}]" for i in range(len(row[place]))]
            else:
                names.append(name)
                cells.append(f"#{place + 1}")
        return names, cells

    def _text(self) -> tuple[list[str], list[str]]:
        database, path = self._database, _literal(self.path)
        query = "SELECT Delimiter, SkipRows FROM sniff_csv(?, header = true, all_varchar = true)"
        separator, skipped = database.execute(query, [path]).fetchall()[0]
        options = {"sep": separator, "skiprows": skipped, "all_varchar": True}
        options |= {"hive_partitioning": False, "quotechar": '"', "comment": ""}
        database.read_csv(path, header=True, **options).create_view("file")
        header, *rows = database.read_csv(path, header=False, **options).limit(1000).fetchall()
        if len(header) == 1:
            self._require_even_rows(header[0] or "")
        cells = (cell for row in rows for cell in row if cell and "," in cell)
        is_number = (cell.strip(" +-").replace(",", "").isdigit() for cell in cells)
        self._has_decimal_comma = separator == ";" and any(is_number)
        return [name or "" for name in header], [f"#{i + 1}" for i in range(len(header))]

    def _require_even_rows(self, header: str) -> None:
        """If a row has more or fewer cells than the rest, DuckDB reads each line as one cell."""
        separator = max(",;\t|", key=header.count)
        count = header.count(separator) + 1
        query = "SELECT #1 FROM file WHERE len(string_split(#1, ?)) != ? LIMIT 1"
        if count > 1 and (found := self._database.execute(query, [separator, count]).fetchall()):
            raise TableError(
                f"{self.path} has {count} cells in its header, but not in the row "
                f"{found[0][0][:200]!r}. Mend or delete that row."
            )

    def _number(self, role: str, cell: str, place: int) -> str:
        """Text without a digit, such as N/A, is a missing value. Other text is an error."""
        text = f"trim(CAST({cell} AS VARCHAR))"
        plain = f"replace(replace({text}, '.', 'x'), ',', '.')" if self._has_decimal_comma else cell
        tries = [f"TRY_CAST({plain} AS DOUBLE)"]
        if role == "episode":
            return f"coalesce({tries[0]}, CAST(hash(nullif({text}, '')) >> 11 AS DOUBLE))"
        if role == "time":
            tries += [f"epoch(TRY_CAST({text} AS {kind}))" for kind in ("TIMESTAMPTZ", "INTERVAL")]
            tries.append(f"epoch(try_strptime({text}, {_DATES}))")
        tries.append(f"CAST(TRY_CAST({text} AS BOOLEAN) AS DOUBLE)")
        message = f"'{_NOT_READ}' || $name{place} || ' has the cell ' || {text}"
        tries.append(f"CASE WHEN regexp_matches({text}, '^[^#]*\\pN') THEN error({message}) END")
        return f"coalesce({', '.join(tries)})"

    def _query(self, form: str) -> Any:
        """In `form`, {} stands for the numbers, as the columns c0, c1 and so on."""
        cells = list(enumerate(self._cells))
        numbers = ", ".join(f"{self._number(role, cell, i)} AS c{i}" for i, (role, cell) in cells)
        filled = " OR ".join(f"trim(CAST({cell} AS VARCHAR)) != ''" for _, cell in self._cells)
        names = {f"name{i}": self.names[i] for i, (role, _) in cells if role != "episode"}
        self._database.execute("SET TimeZone = 'UTC'")
        query = form.format(f"(SELECT {numbers} FROM file WHERE {filled})")
        return self._database.execute(query, names)

    def places(self, role: str) -> list[int]:
        """Of its columns in a piece, those of its parts included."""
        return [i for i, (own, _) in enumerate(self._cells) if own.partition(".")[0] == role]

    def ranges(self, role: str) -> Array:
        """For each of its columns: the lowest value, the highest, and whether all are whole."""
        each = (
            f"{aggregate} FILTER (isfinite(c{i}))"
            for i in self.places(role)
            for aggregate in (f"min(c{i})", f"max(c{i})", f"bool_and(c{i} = round(c{i}))")
        )
        found = self._query(f"SELECT {', '.join(each)} FROM {{}}").fetchall()[0]
        return np.array(found, float).reshape(-1, 3)

    def load(self) -> int:
        """Returns the number of rows. With a time, those of each episode are put in order."""
        self._query("CREATE TABLE numbers AS FROM {}")
        if times := self.places("time"):
            sample = self._rows(0, _SAMPLE_ROWS)
            episodes = np.diff(sample[:, self.places("episode")], axis=0)
            follows = (np.diff(sample[:, times[0]]) > 0) & ~episodes.any(axis=1)
            if follows.sum() < _IN_ORDER * len(follows):
                order = ", ".join(f"c{i}" for i in self.places("episode") + times)
                self._database.execute("SET memory_limit = '400MB'")
                self._database.execute(
                    f"CREATE OR REPLACE TABLE numbers AS FROM numbers ORDER BY {order}, rowid"
                )
        return int(self._database.execute("SELECT count(*) FROM numbers").fetchall()[0][0])

    def pieces(self, count: int) -> Iterator[Array]:
        """Each also has the first row of the next, or at the end a row of NaN."""
        size = max(_PIECE_NUMBERS // len(self.names), 1)
        for first in range(0, count, size):
            rows = self._rows(first, first + size + 1)
            is_last = first + size >= count
            yield np.vstack([rows, np.full(len(self.names), np.nan)]) if is_last else rows

    def _rows(self, first: int, end: int) -> Array:
        query = f"FROM numbers WHERE rowid >= {first} AND rowid < {end}"
        columns = self._database.execute(query).fetchnumpy().values()
        return np.column_stack([np.ma.filled(column, np.nan) for column in columns])


@contextlib.contextmanager
def opened(path: str, given: roles.Roles) -> Iterator[Table]:
    with _connected(path) as database:
        yield Table(database, path, given)
