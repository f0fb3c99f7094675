"""Writers of CSV manifests, and of Parquet files in the format of Hugging Face's `datasets`."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def list_records(directory):
    """Return the (path, label, split) of each image in `directory`, as <split>/<class>/."""
    paths = sorted(directory.glob("*/*/*.png"))
    return [(str(path), path.parent.name, path.parts[-3]) for path in paths]


def format_csv(rows, header=("path", "label", "split"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def write_parquet(path, records, image_column="image", label_column="label", is_embedded=True):
    """Write `records` with a `ClassLabel` whose names are not sorted. A label of None is -1."""
    names = sorted({label for _, label, _ in records if label}, reverse=True)
    images = [
        {"bytes": file.read_bytes(), "path": file.name}
        if is_embedded
        else {"bytes": None, "path": str(file.resolve())}
        for file in (Path(record[0]) for record in records)
    ]
    columns = {
        image_column: pa.array(images, pa.struct({"bytes": pa.binary(), "path": pa.string()})),
        label_column: [names.index(label) if label else -1 for _, label, _ in records],
    }
    features = {
        image_column: {"_type": "Image"},
        label_column: {"names": names, "_type": "ClassLabel"},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=3)
