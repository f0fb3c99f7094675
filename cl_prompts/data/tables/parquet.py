"""Read a Parquet file of images, as Hugging Face's `datasets` writes it."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cl_prompts.data.sources import EmbeddedImage, EncodedImage
from cl_prompts.data.tables.rows import (
    Row,
    build_row,
    match_columns,
    resolve_image_path,
    select_columns,
)
from cl_prompts.utils.errors import UserError

_BATCH_ROW_COUNT = 16
_BUFFER_BYTES = 2**20
_LOAD_LOCK = threading.Lock()


@dataclass(eq=False)
class _ImageColumn:
    """A column of encoded images, read on first use so that an unused split takes no memory."""

    table: Path
    name: str
    _cells: list[Any] | None = field(default=None, repr=False)

    def load_cells(self) -> list[Any]:
        if self._cells is None:
            with _LOAD_LOCK:
                self._cells = self._cells or self._read_cells()
        return self._cells

    def _read_cells(self) -> list[Any]:
        with _open_table(self.table) as file:
            batches = file.iter_batches(_BATCH_ROW_COUNT, columns=[self.name], use_threads=False)
            cells = [cell for batch in batches for cell in batch.column(0).to_pylist()]
        pa.default_memory_pool().release_unused()
        return cells


@dataclass(frozen=True, slots=True)
class _ParquetImage(EmbeddedImage):
    column: _ImageColumn
    index: int

    def __str__(self) -> str:
        return _format_location(self.column.table, self.index)

    def read_bytes(self) -> bytes:
        cell = self.column.load_cells()[self.index]
        content, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, "")
        if content is None and path:  # `datasets` stores only the path of an image not embedded
            return resolve_image_path(self.column.table, str(self), path).read_bytes()
        return content or b""


def read_parquet(table: Path) -> list[Row]:
    """Return the rows of `table`, whose images are embedded or are paths. Only labels are read."""
    with _open_table(table) as file:
        schema = file.schema_arrow
        class_names = _get_class_names(table, schema)
        candidates = match_columns(schema.names)
        embedded = [index for index, each in enumerate(schema) if _is_image_type(each.type)]
        if embedded:
            candidates["path"] = [i for i in embedded if schema.names[i] == "image"] or embedded
        if "label" not in candidates and class_names:
            candidates["label"] = [schema.names.index(name) for name in class_names]
        indices = select_columns(table, schema.names, candidates)
        names = {role: schema.names[index] for role, index in indices.items()}
        column = _ImageColumn(table, names.pop("path")) if embedded else None
        values = file.read(columns=list(names.values())).to_pylist()
    rows = []
    for index, record in enumerate(values):
        location = _format_location(table, index)
        cells = {
            role: _convert_to_text(location, name, record[name], class_names.get(name))
            for role, name in names.items()
        }
        image: EncodedImage = (
            _ParquetImage(column, index)
            if column
            else resolve_image_path(table, location, cells["path"])
        )
        rows.append(build_row(location, image, cells))
    return rows


@contextmanager
def _open_table(table: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(table, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"Cannot read {table}, which may be incomplete or a Git LFS pointer: {error}"
        ) from error


def _format_location(table: Path, index: int) -> str:
    return f"{table}, row {index}"


def _is_image_type(data_type: Any) -> bool:
    if pa.types.is_struct(data_type) and "bytes" in data_type.names:
        data_type = data_type.field("bytes").type
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _get_class_names(table: Path, schema: Any) -> dict[str, list[str]]:
    """Return the names of each `ClassLabel` column of `schema`, by column name."""
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        return {
            name: list(map(str, feature["names"]))
            for name, feature in (metadata.get("info", {}).get("features") or {}).items()
            if name in schema.names
            and isinstance(feature, dict)
            and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The huggingface metadata of {table} is invalid: {error!r}") from error


def _convert_to_text(location: str, column: str, value: Any, class_names: list[str] | None) -> str:
    """Return `value` as text or as one of `class_names`. Null and the class -1 become empty."""
    if value is None:
        return ""
    if not isinstance(value, str | int):
        raise UserError(
            f"{location}: {column!r} is a {type(value).__name__}, expected text or an integer."
        )
    if class_names is None or isinstance(value, str):
        return str(value)
    if not -1 <= value < len(class_names):
        raise UserError(
            f"{location}: {column!r} is {value}, but there are {len(class_names)} class names."
        )
    return "" if value == -1 else class_names[value]
