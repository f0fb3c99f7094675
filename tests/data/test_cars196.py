from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from cl_prompts import UserError, recipes
from cl_prompts.data.collection import read_collection
from cl_prompts.data.datasets import cars196
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.scenarios.order import compute_task_sizes


def save_annotations(path, entries):
    savemat(path, {"annotations": np.array(entries, [("fname", object), ("class", object)])})


@pytest.fixture
def devkit():
    directory = Path("root/stanford_cars")
    (directory / "devkit").mkdir(parents=True)
    savemat(directory / "devkit/cars_meta.mat", {"class_names": np.array(["red", "blue"], object)})
    for split, count in {"train": 3, "test": 2}.items():
        write_synthetic_images(directory, count, ["red"], seed=count)
        (directory / "red").rename(directory / f"cars_{split}")
    save_annotations(
        directory / "devkit/cars_train_annos.mat", [("0.png", 1), ("1.png", 2), ("2.png", 1)]
    )
    save_annotations(directory / "cars_test_annos_withlabels.mat", [("0.png", 2), ("1.png", 1)])
    return directory


def test_scenario_has_the_published_task_sizes():
    settings = recipes.resolve_settings("simplecil", "cars196-10", {})
    assert compute_task_sizes(196, settings) == [20] * 9 + [16]


@pytest.mark.parametrize("data", ["root", "root/cars196"])
@pytest.mark.parametrize(("train_count", "is_official"), [(100, True), (101, True), (120, False)])
def test_class_directories_are_official_if_nearly_complete(
    data, train_count, is_official, monkeypatch, caplog
):
    monkeypatch.setattr(cars196, "OFFICIAL_SIZES", (2, train_count, 4))
    write_synthetic_images(Path("root/cars196/train"), 50, ["red", "blue"])
    write_synthetic_images(Path("root/cars196/test"), 2, ["red", "blue"], seed=1)
    collection = read_collection("cars196", Path(data), False)
    assert [collection.class_names[s.label] for s in collection.test] == ["blue"] * 2 + ["red"] * 2
    assert collection.is_user_split != is_official
    assert ("100 training and 4 test images" in caplog.text) == (train_count != 100)


def test_devkit_layout_labels_classes_by_name(devkit):
    collection = read_collection("cars196", Path("root"), False)
    assert collection.class_names == ["blue", "red"]
    assert {s.source.name: s.label for s in collection.train} == {
        "0.png": 1,
        "1.png": 0,
        "2.png": 1,
    }
    assert {s.source.name: s.label for s in collection.test} == {"0.png": 0, "1.png": 1}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "withlabels.mat is missing"),
        (lambda path: path.write_text("text"), "not a MATLAB file"),
        (lambda path: save_annotations(path, [("0.png", 3), ("1.png", 1)]), "a class from 1 to 2"),
        (lambda path: save_annotations(path, [("0.png", 1), ("9.png", 1)]), "such as 9.png"),
    ],
)
def test_bad_devkit_is_refused(corrupt, message, devkit):
    corrupt(devkit / "cars_test_annos_withlabels.mat")
    with pytest.raises(UserError, match=message):
        read_collection("cars196", devkit, False)


def test_absent_data_names_both_layouts():
    with pytest.raises(UserError, match=r"train/CLASS/.*devkit/cars_train_annos\.mat"):
        read_collection("cars196", Path("absent"), False)
