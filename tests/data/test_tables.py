"""CSV manifests and Parquet files against the same images in class directories."""

import json
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cl_prompts.data.collection import read_collection
from cl_prompts.data.tables.discovery import read_tables
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.utils.errors import UserError
from tests.table_builders import format_csv, list_records, write_parquet

CLASS_NAMES = {"red": "007", "green": "NA", "blue": "café, noir"}


@pytest.fixture
def records():
    """The (path, label, split) of each image of the directory `images`."""
    for seed, split in enumerate(("train", "test")):
        write_synthetic_images(Path("images", split), 3 - seed, list(CLASS_NAMES), seed=seed)
        for colour, name in CLASS_NAMES.items():
            Path("images", split, colour).rename(Path("images", split, name))
    return list_records(Path("images"))


def read(data, dataset="folder"):
    return read_collection(dataset, data, False)


def assert_equals_directory(data):
    collection = read(data)
    assert collection.class_names == ["007", "NA", "café, noir"]
    assert (len(collection.train), len(collection.test)) == (9, 6)
    assert collection.compute_fingerprint() == read("images").compute_fingerprint()


def write_manifest(text):
    Path("labels.csv").write_bytes(text.encode())
    return "labels.csv"


SPREADSHEET_VARIANTS = {
    "clean": format_csv,
    "bom": lambda r: "\ufeff" + format_csv(r),
    "crlf": lambda r: format_csv(r, lineterminator="\r\n"),
    "cr": lambda r: format_csv(r, lineterminator="\r"),
    "semicolons": lambda r: format_csv(r, delimiter=";"),
    "tabs": lambda r: format_csv(r, delimiter="\t"),
    "quoted": lambda r: format_csv(r, delimiter=";", quoting=1),
    "sep line": lambda r: "sep=;\n" + format_csv(r, delimiter=";"),
    "title": lambda r: "Image,,\n,,\n" + format_csv(r),
    "headers": lambda r: format_csv(r, [" File Name ", "CLASS", "Split\xa0"]),
    "blank rows": lambda r: format_csv(r).replace("\n", "\n\n,,\n"),
    "empty columns": lambda r: format_csv(r).replace("\n", ",,\n"),
    "index column": lambda r: format_csv(
        [(index, *row) for index, row in enumerate(r)], ["", "path", "label", "split"]
    ),
    "padded cells": lambda r: format_csv([(f" {p} ", f"{c} ", f" {s.title()}") for p, c, s in r]),
    "backslashes": lambda r: format_csv(r).replace("/", "\\"),
    "absolute paths": lambda r: format_csv([(Path(p).resolve(), c, s) for p, c, s in r]),
    "decomposed label": lambda r: format_csv([(p, c.replace("é", "e\u0301"), s) for p, c, s in r]),
    "reversed rows": lambda r: format_csv(r[::-1]),
}


@pytest.mark.parametrize("variant", SPREADSHEET_VARIANTS)
def test_manifest_equals_the_directory(variant, records):
    assert_equals_directory(write_manifest(SPREADSHEET_VARIANTS[variant](records)))


@pytest.mark.parametrize(("encoding", "line_number"), [("cp1252", 6), ("utf-16", 1)])
def test_other_encodings_are_refused_with_the_remedy(encoding, line_number, records):
    Path("labels.csv").write_bytes(format_csv(records).encode(encoding))
    with pytest.raises(UserError, match=f'line {line_number}: .* Save it as "CSV UTF-8"'):
        read("labels.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named 'path'"),
        ("a.png,cat\n", "no column named 'path'. Its column names are: 'a.png', 'cat'"),
        ("path;breed\na.png;cat\n", "no column named 'label'.*'path', 'breed'"),
        ("path,label\n", "no labelled rows"),
        ("path,class,category\n", "ambiguous: 'class' and 'category'"),
        ("path,label,Label\n", "ambiguous: 'label' and 'Label'"),
        ("path,label\n\na.png\n", "line 3: the label is empty"),
        ("path,label\n,cat\n", "line 2: the path is empty"),
        ("path,label\nC:\\b.png,cat\n", "line 2: there is no file C:/b.png"),
        ("path,label,\na.png,cat, black\n", "line 2: there are more cells"),
        ('path,label\na.png,"cat\na.png,dog\n', "line 2: invalid CSV quoting"),
        ("path,label,split\na.png,cat,trian\n", "line 2: the split is 'trian'"),
        ("path,label,split\na.png,cat,\n", "line 2: the split is ''"),
        ("path,label,split\na.png,cat,test\n", "no training split"),
        ("path,label\na.png,cat\na.png,Cat\n", "differ only in case"),
        ("path,label,split\na.png,cat,train\na.png,dog,val\n", "class with no training images"),
    ],
)
def test_invalid_manifest_names_the_cause(text, message, records):
    shutil.copy(records[0][0], "a.png")
    with pytest.raises(UserError, match=message):
        read(write_manifest(text))


def test_workbook_is_refused():
    Path("labels.xlsx").touch()
    with pytest.raises(UserError, match="not a table"):
        read("labels.xlsx")


def test_unlabelled_test_split_yields_to_validation(records, caplog):
    rows = [(path, label, split.replace("test", "val")) for path, label, split in records]
    assert_equals_directory(write_manifest(format_csv([*rows, ("absent.png", "", "test")])))
    assert "Testing on 'val'. Not using these splits of labels.csv: test" in caplog.text


def test_splits_come_from_the_paths_only_if_all_have_one(records):
    rows = [(path.removeprefix("images/"), label) for path, label, _ in records]
    Path("images/labels.csv").write_text(format_csv(rows, ["path", "label"]))
    assert_equals_directory("images/labels.csv")
    unsplit = read(write_manifest(format_csv([row[:2] for row in records], ["path", "label"])))
    assert (len(unsplit.train), unsplit.test) == (15, None)


def test_domain_column_equals_domain_directories():
    rows = []
    for seed, domain in enumerate(("sketch", "photo")):
        for index, split in enumerate(("train", "test")):
            write_synthetic_images(
                Path("d", domain, split), 2, ["red", "blue"], seed=2 * seed + index
            )
        rows += [(*record, domain) for record in list_records(Path("d", domain))]
    header = ["path", "label", "split", "domain"]
    actual = read(write_manifest(format_csv(rows, header)), "folder-domains")
    assert actual.list_domains() == ["photo", "sketch"]
    assert actual.compute_fingerprint() == read("d", "folder-domains").compute_fingerprint()
    for row, message in [
        ((*rows[0][:2], "train", ""), "line 18: the domain is empty"),
        ((*rows[0][:2], "test", "art"), "'art' has no training rows"),
    ]:
        with pytest.raises(UserError, match=message):
            read(write_manifest(format_csv([*rows, row], header)), "folder-domains")
    with pytest.raises(UserError, match="no 'domain' column"):
        read(write_manifest(format_csv([row[:3] for row in rows])), "folder-domains")


def test_imagefolder_metadata_equals_the_directory(records, caplog):
    for split in ("train", "test"):
        Path("hub", split).mkdir(parents=True)
        rows = [(f"{i:02}.png", c, p) for i, (p, c, s) in enumerate(records) if s == split]
        for name, _, path in rows:
            shutil.copy(path, Path("hub", split, name))
        text = format_csv(rows, ["file_name", "label", "text"])
        Path("hub", split, "metadata.csv").write_text(text)
    shutil.copy(records[0][0], "hub/train/extra.png")
    assert_equals_directory("hub")
    assert "Not using 1 images that no table lists, such as hub/train/extra.png" in caplog.text


def test_class_directories_apply_beside_an_unlabelled_table_or_with_the_marker(records):
    expected = read("images").compute_fingerprint()
    Path("images/train/metadata.csv").write_text("file_name,text\n007/0.png,a caption\n")
    pq.write_table(pa.table({"feature": [0.5]}), "images/features.parquet")
    assert read("images").compute_fingerprint() == expected
    Path("images/train/metadata.csv").write_text("file_name,label\n007/0.png,other\n")
    assert read("images").class_names == ["other"]
    Path("images/train/.classes").touch()
    assert read("images").compute_fingerprint() == expected


def write_shards(records, pattern="hub/data/{split}-{index:05}-of-00002.parquet", **options):
    for split in ("train", "test"):
        rows = [record for record in records if record[2] == split]
        for index, shard in enumerate((rows[:4], rows[4:])):
            write_parquet(Path(pattern.format(split=split, index=index)), shard, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pattern": "hub/default/{split}/{index:04}.parquet"},
        {"image_column": "img", "label_column": "species"},
        {"is_embedded": False},
    ],
    ids=str,
)
def test_parquet_shards_equal_the_directory(options, records):
    write_shards(records, **options)
    assert_equals_directory("hub")


@pytest.mark.parametrize("column", ["bytes", "path"])
def test_parquet_without_metadata_equals_the_directory(column, records):
    paths, labels, splits = zip(*records, strict=True)
    images = [Path(path).read_bytes() for path in paths] if column == "bytes" else paths
    labels = pa.array(labels).dictionary_encode()
    pq.write_table(pa.table({"image": images, "label": labels, "split": splits}), "all.parquet")
    assert_equals_directory("all.parquet")


def test_one_shard_is_unsplit_whatever_its_name(records):
    write_parquet(Path("test-00000-of-00001.parquet"), records)
    collection = pickle.loads(pickle.dumps(read("test-00000-of-00001.parquet")))
    assert (len(collection.train), collection.test) == (15, None)
    assert collection.train[0].source.read_bytes() == Path(records[0][0]).read_bytes()


def test_unlabelled_and_missing_shards_are_reported(records, caplog):
    write_shards([(path, label if s == "train" else None, s) for path, label, s in records])
    write_parquet(Path("hub/data/extra-00000-of-00003.parquet"), records)
    collection = read("hub")
    assert (len(collection.train), collection.test) == (9, None)
    assert "Not using these splits of hub: data/extra-00000-of-00003.parquet, test" in caplog.text
    assert "Found 1 of the 3 shards hub/data/extra-*" in caplog.text


def test_two_configurations_are_refused(records):
    for name in ("cropped", "full"):
        write_parquet(Path("hub", name, "train-00000-of-00001.parquet"), records)
    with pytest.raises(UserError, match="hub/cropped and hub/full both"):
        read("hub")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": [b"x"], "label": [[0, 1]]}, "row 0: 'label' is a list"),
        ({"image": [b"x"], "label": [1]}, "'label' is 1, but there are 1 class names"),
        ({"image": [b"x"], "text": ["a"]}, "no column named 'label'"),
        ({"left": [b"x"], "right": [b"x"], "label": [0]}, "ambiguous: 'left' and 'right'"),
        ({"image": [b"x"], "label": [0]}, "Cannot read the image hub/a.parquet, row 0: it is"),
        ({"image": [None, b"x"], "label": [0, 0]}, "row 0: it is empty"),
        (None, "Git LFS pointer"),
    ],
)
def test_invalid_parquet_names_the_cause(columns, message):
    Path("hub").mkdir()
    features = {"label": {"names": ["cat"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    if columns is None:
        Path("hub/a.parquet").write_text("version 1\n")
    else:
        pq.write_table(pa.table(columns, metadata=metadata), "hub/a.parquet")
    with pytest.raises(UserError, match=message):
        read("hub")


def test_parquet_images_are_loaded_on_first_use_and_held_once():
    image_bytes, row_count = 2**15, 512
    table = pa.table({"image": [os.urandom(image_bytes) for _ in range(row_count)]})
    pq.write_table(table.append_column("label", pa.array([0] * row_count)), "large.parquet")
    del table
    total_bytes, arrow_bytes = image_bytes * row_count, pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        rows = read_tables(Path("large.parquet"))
        assert tracemalloc.get_traced_memory()[1] < 0.2 * total_bytes
        assert sum(len(row.image.read_bytes()) for row in rows) == total_bytes
        assert tracemalloc.get_traced_memory()[1] < 1.2 * total_bytes
    finally:
        tracemalloc.stop()
    assert pa.total_allocated_bytes() - arrow_bytes < 0.1 * total_bytes
