"""Read a CSV file that lists images."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from cl_prompts.data.tables.rows import (
    Row,
    build_row,
    match_columns,
    resolve_image_path,
    select_columns,
)
from cl_prompts.utils.errors import UserError

_DELIMITERS = ",;\t|"
_MAX_HEADER_INDEX = 20  # a title or a `sep=;` line may precede the header


def read_manifest(table: Path) -> list[Row]:
    """Return the rows of the UTF-8 CSV file `table`. Every cell is text."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{table}, line {line_number}: the byte {error.object[error.start]:#x} is not valid "
            'UTF-8. The file may be Windows-1252 or UTF-16. Save it as "CSV UTF-8".'
        ) from None
    delimiter, header_index, header = _find_header(table, text)
    columns, rows = select_columns(table, header, match_columns(header)), []
    column_count = max(index for index, name in enumerate(header) if name.strip()) + 1
    for location, cells in islice(_parse_records(table, text, delimiter), header_index + 1, None):
        if any(cell.strip() for cell in cells[column_count:]):
            raise UserError(
                f"{location}: there are more cells than the header's {column_count}. "
                f"Name every column, and quote any value that contains {delimiter!r}."
            )
        values = {role: cells[i] if i < len(cells) else "" for role, i in columns.items()}
        rows.append(
            build_row(location, resolve_image_path(table, location, values["path"]), values)
        )
    return rows


def _find_header(table: Path, text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, index and cells of the first record with the most known columns."""
    candidates: list[tuple[str, int, list[str]]] = []
    for delimiter in _DELIMITERS:
        records = islice(_parse_records(table, text, delimiter), _MAX_HEADER_INDEX)
        with suppress(UserError):  # quotes are misplaced under any other delimiter
            for index, (_, cells) in enumerate(records):
                candidates.append((delimiter, index, cells))
    return max(candidates, key=lambda each: len(match_columns(each[2])), default=(",", 0, []))


def _parse_records(table: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and cells of each record of `text` that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{table}, line {line_number}", cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{table}, line {line_number}: invalid CSV quoting: {error}.") from None
