"""The commands on CSV and Parquet tables, against the same images in class directories."""

import json
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import cl_prompts
from cl_prompts.cli import main
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.utils.errors import UserError
from tests.builders import get_small_settings, read_files
from tests.table_builders import format_csv, list_records, write_parquet


def write_csv(records):
    Path("labels.csv").write_text(format_csv(records))
    return "labels.csv"


def write_shards(records):
    for split in ("train", "test"):
        rows = [record for record in records if record[2] == split]
        write_parquet(Path(f"hub/{split}-00000-of-00001.parquet"), rows)
    return "hub"


def invoke_json(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


parametrize_writers = pytest.mark.parametrize("write_table", [write_csv, write_shards])


@parametrize_writers
def test_run_has_the_identity_and_scores_of_the_directory(write_table, backbone, image_directory):
    records, settings = list_records(image_directory), get_small_settings(backbone, epochs=1)

    def run(data, out):
        return cl_prompts.run("coda", "folder", data=data, out=out, **settings)

    expected, table = run(image_directory, "a"), write_table(records)
    assert run(table, "b")["accuracy_matrix"] == expected["accuracy_matrix"]
    assert run(table, "a")["timing"] == expected["timing"]  # the stored run is reused
    assert cl_prompts.load("a/model").learned_images == cl_prompts.load("b/model").learned_images

    records[0] = (*next(record for record in records if record[2] == "train")[:2], "test")
    with pytest.raises(UserError, match="the images or their classes have changed"):
        run(write_table(records), "b")
    assert run(table, "c")["duplicates"]["excluded_test"] == 1


@parametrize_writers
def test_learn_evaluate_and_calibrate_equal_the_directory(write_table, backbone, monkeypatch):
    for seed, split in enumerate(("train", "test")):
        write_synthetic_images(Path("images", split), 10, ["red", "blue"], seed=seed)
    Path("images/test/red/0.png").rename("images/test/blue/mistake.png")
    table, outcomes = write_table(list_records(Path("images"))), []
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    for model, data in (("a", "images"), ("b", table)):
        learned = invoke_json("learn", model, data, "--backbone", backbone, "--epochs", 1)
        report = invoke_json("evaluate", model, data, "--out", "page.html")
        outcomes.append([learned, report, invoke_json("calibrate", model, data)])
    assert outcomes[0] == outcomes[1]
    assert learned["test_images"] == report["images"] == 20
    assert Path("page.html").read_text().count("data:image/jpeg") == 1
    assert cl_prompts.load("a").learn(table)["repeated_images"] == 20
    assert not read_files(Path("temporary"))


def test_learn_refuses_a_label_option_and_a_test_only_table(model_directory, image_directory):
    table = write_csv([record for record in list_records(image_directory) if record[2] == "test"])
    with pytest.raises(UserError, match="which label='red' requires"):
        cl_prompts.learn(model_directory, table, label="red")
    with pytest.raises(UserError, match="no training split"):
        cl_prompts.learn(model_directory, table)
    assert cl_prompts.load(model_directory).evaluate(table)["images"] == 6
