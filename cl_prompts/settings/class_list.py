"""A file that gives the order of the classes, or the classes of each task."""

import csv
import io
from pathlib import Path

from cl_prompts.utils.errors import UserError

SUFFIXES = ".txt", ".csv"


def read_class_list(path: Path) -> list[str] | list[list[str]]:
    """Return the class names in `path`, grouped by task if it has tasks.

    A .txt file has a name on each line. A .csv file has the column `class`, and optionally `task`.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the class_order file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The class_order file {path} must be saved as UTF-8.") from error
    if path.suffix.lower() == ".txt":
        return [name for line in text.splitlines() if (name := line.strip())]
    try:
        return _parse_table(text, path)
    except csv.Error as error:
        raise UserError(f"{path} is not a valid CSV file: {error}.") from error


def _parse_table(text: str, path: Path) -> list[str] | list[list[str]]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
    header = [cell.lower() for cell in next(rows, [])]
    # Without `task`, another column could be its misspelling, which would change the tasks.
    if [*filter(None, header)] != ["class"] and not header.count("class") == header.count(
        "task"
    ) == 1:
        raise UserError(
            f"The first row of {path} must name the columns class and task, or only class. "
            f"It has {header}."
        )
    tasks: dict[int, list[str]] = {}
    for cells in rows:
        row, location = dict(zip(header, cells, strict=False)), f"{path}, line {reader.line_num}"
        if not row.get("class") or any(cells[len(header) :]):
            raise UserError(f"{location} has the cells {cells}, expected one for each of {header}.")
        task = row.get("task", "").removesuffix(".0") if "task" in header else "0"
        if not task.isdecimal():
            raise UserError(f"{location}: task must be a non-negative integer, got {task!r}.")
        tasks.setdefault(int(task), []).append(row["class"])
    return [tasks[task] for task in sorted(tasks)] if "task" in header else tasks.get(0, [])
