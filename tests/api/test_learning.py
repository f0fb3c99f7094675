import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError
from cl_prompts.laws.isolation import assert_identical, copy_state_dict
from cl_prompts.laws.synthetic_images import COLOURS, write_synthetic_images
from cl_prompts.strategies import PromptStrategy
from tests.builders import allow_small_tasks, get_small_settings, read_files


def compute_accuracy(classifier, image_directory):
    files = [f for name in classifier.class_names for f in image_directory.glob(f"test/{name}/*")]
    names = classifier.predict(files)
    return fmean(name == file.parent.name for name, file in zip(names, files, strict=True))


def test_updates_add_classes_without_earlier_images(
    model_directory, write_update, image_directory, tmp_path
):
    shutil.rmtree(tmp_path / "update-0")
    for counts in ({"green": 6}, {"cyan": 40, "pink": 1, "red": 3}, {"white": 5, "yellow": 5}):
        report = cl_prompts.learn(model_directory, directory := write_update(**counts))
        shutil.rmtree(directory)
        assert report["images"] == sum(counts.values())
        assert report["new_classes"] == [name for name in counts if name != "red"]
    classifier = cl_prompts.load(model_directory)
    assert classifier.class_names == ["blue", "red", "green", "cyan", "pink", "white", "yellow"]
    assert classifier.model.statistics.counts.tolist() == [10, 13, 6, 40, 1, 5, 5]
    assert compute_accuracy(classifier, image_directory) == 1
    assert len(list(model_directory.glob("*.safetensors"))) == 1


def test_model_can_start_from_one_image(backbone, write_update, image_directory):
    for colour in ("red", "blue"):
        report = cl_prompts.learn("model", write_update(**{colour: 1}), backbone=backbone)
        assert "held_out_accuracy" not in report
        assert compute_accuracy(cl_prompts.load("model"), image_directory) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_learn_supports_half_precision(precision, backbone, write_update, image_directory):
    for directory in (write_update(red=10, blue=10), write_update(green=10, cyan=10)):
        settings = {"backbone": backbone, "precision": precision, "batch_size": 8}
        assert cl_prompts.learn("model", directory, **settings)["adapted"]
    assert compute_accuracy(cl_prompts.load("model"), image_directory) == 1


def test_label_applies_to_flat_directory(model_directory, write_update):
    flat_directory = write_update(green=5) / "green"
    assert cl_prompts.learn(model_directory, flat_directory, label="Grün")["new_classes"] == [
        "Grün"
    ]
    assert cl_prompts.load(model_directory).predict([flat_directory / "0.png"]) == ["Grün"]


def test_holdout_images_are_scored_before_being_learned(backbone, write_update):
    # The last fifth of "red" is blue, so only a model trained on it classifies it correctly.
    directory = write_update(red=8, blue=20)
    for index in (0, 1):
        shutil.move(directory / f"blue/{index}.png", directory / f"red/z{index}.png")
    report = cl_prompts.learn("model", directory, backbone=backbone, batch_size=8, prior_images=0)
    assert report["adapted"]
    assert (report["held_out_images"], report["held_out_accuracy"]) == (5, 60)
    assert report["held_out_class_accuracy"] == 50

    write_synthetic_images(directory / "other", 2, ["green"])
    for index in (0, 1):
        shutil.move(directory / f"other/green/{index}.png", directory / f"red/z{index}.png")
    shutil.rmtree(directory / "other")
    cl_prompts.learn("changed", directory, backbone=backbone, batch_size=8, prior_images=0)
    first, second = (cl_prompts.load(name).model for name in ("model", "changed"))
    assert_identical(copy_state_dict(first.prompts.pools), copy_state_dict(second.prompts.pools))
    assert not first.statistics.means.equal(second.statistics.means)


def test_test_directory_is_scored_and_not_learned(model_directory, write_update, caplog):
    directory = write_update(green=5)
    (directory / "train").mkdir()
    (directory / "green").rename(directory / "train/green")
    write_synthetic_images(directory / "test", 3, ["red", "green"], seed=7)
    shutil.copy(directory / "train/green/0.png", directory / "test/green/copy.png")
    report = cl_prompts.learn(model_directory, directory)
    assert (report["images"], report["test_images"], report["test_accuracy"]) == (5, 6, 100)
    assert "1 copies of learned images" in caplog.text


def test_learned_images_are_skipped(model_directory, write_update, tmp_path):
    before = read_files(model_directory)
    report = cl_prompts.learn(model_directory, tmp_path / "update-0")
    assert (report["images"], report["repeated_images"]) == (0, 20)
    assert read_files(model_directory) == before

    new_images = write_update(red=2, green=2)
    shutil.copy(new_images / "red/0.png", new_images / "red/twice.png")
    shutil.copy(tmp_path / "update-0/red/0.png", new_images / "red/renamed.png")
    report = cl_prompts.learn(model_directory, new_images)
    assert (report["images"], report["repeated_images"]) == (4, 2)


def test_learned_images_with_different_label_are_rejected(model_directory, tmp_path):
    before = read_files(model_directory)
    (tmp_path / "update-0/red").rename(tmp_path / "update-0/crimson")
    with pytest.raises(UserError, match=r"10 images.*learned as 'red' and given as 'crimson'"):
        cl_prompts.learn(model_directory, tmp_path / "update-0")
    with pytest.raises(UserError, match="learned as 'blue' and given as 'red'"):
        cl_prompts.learn(model_directory, tmp_path / "update-0/blue", label="red")
    assert read_files(model_directory) == before


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"apple": "red", "tomato": "red"}, "same image, in the classes 'apple' and 'tomato'"),
        ({"Apple": "red", "apple": "green"}, "'Apple' and 'apple' differ only"),
        ({"car": "red", "train/steam": "blue", "train/diesel": "green"}, "ambiguous"),
    ],
)
def test_rejected_first_update_creates_no_directory(sources, message, backbone, image_directory):
    for name, colour in sources.items():
        shutil.copytree(image_directory / "test" / colour, Path("new", name))
    with pytest.raises(UserError, match=message):
        cl_prompts.learn("model", "new", backbone=backbone)
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("directories", "new_classes"),
    [
        (["red/monday", "red/tuesday"], []),
        (["export/red", "export/kiwi"], ["kiwi"]),
        (["red/day1", "red/day2", "kiwi/day1", "kiwi/day2"], ["kiwi"]),
        (["seg_train/seg_train/kiwi", "seg_train/seg_train/lime"], ["kiwi", "lime"]),
    ],
)
def test_update_detects_class_directory_level(
    directories, new_classes, model_directory, image_directory
):
    for name, colour in zip(directories, COLOURS, strict=False):
        shutil.copytree(image_directory / "test" / colour, Path("new", name))
    report = cl_prompts.learn(model_directory, "new")
    assert (report["new_classes"], report["images"]) == (new_classes, 3 * len(directories))


def test_pools_stop_growing_after_adapted_tasks(backbone, write_update, image_directory):
    cl_prompts.learn(
        "model",
        write_update(red=3, blue=3),
        backbone=backbone,
        strategy="coda-plus",
        adapted_tasks=2,
        min_classes=2,
        epochs=4,
    )
    classifier, sizes = cl_prompts.load("model"), []
    for colour in sorted(COLOURS.keys() - {"red", "blue"}):
        classifier.learn(write_update(**{colour: 3, "red": 1}))
        sizes.append(sum(p.numel() for p in classifier.model.prompts.parameters()))
    assert set(sizes) == {6 * 3 * 2 * 16 * 32}  # blocks, matrices, tasks, components, width
    assert compute_accuracy(classifier, image_directory) == 1


@pytest.mark.parametrize(
    ("strategy", "head"),
    [("coda", "ridge"), ("coda-plus", "aligned"), ("frozen", "ncm"), ("finetune", "lda")],
)
def test_run_model_can_be_updated(strategy, head, backbone, write_update, image_directory):
    data = write_update(red=10, blue=10, cyan=10, pink=10)
    settings = get_small_settings(
        backbone, tasks=2, head=head, ridge_features=64, **allow_small_tasks(strategy)
    )
    cl_prompts.run(strategy, "folder", data=data, out="run", **settings)
    assert cl_prompts.learn("run/model", data)["repeated_images"] == 32  # the run tested on 8
    cl_prompts.learn("run/model", write_update(green=10, white=10))
    assert compute_accuracy(cl_prompts.load("run/model"), image_directory) > 0.8


def test_linear_head_does_not_record_holdout_images_as_learned(backbone, write_update):
    directory = write_update(red=10, blue=10)
    assert cl_prompts.learn("model", directory, backbone=backbone, head="linear")["images"] == 16
    assert cl_prompts.learn("model", directory)["repeated_images"] == 16
    with pytest.raises(UserError, match="one class alone"):
        cl_prompts.learn("model", write_update(green=5))


def test_user_method_runs_only_when_specified(backbone, write_update):
    example = Path(__file__).parents[2] / "examples/softmax_router.py"
    cl_prompts.learn("model", write_update(red=5, blue=5), strategy=example, backbone=backbone)
    new_images = write_update(green=5)
    with pytest.raises(UserError, match="If you trust that file"):
        cl_prompts.learn("model", new_images)
    assert cl_prompts.learn("model", new_images, strategy=example)["classes"] == 3


def test_stored_method_setting_is_ignored(model_directory, write_update):
    Path("other.py").write_text("open('ran', 'w')")
    metadata = json.loads((model_directory / "model.json").read_text())
    metadata["settings"]["method"] = "other.py"
    (model_directory / "model.json").write_text(json.dumps(metadata))
    assert cl_prompts.learn(model_directory, write_update(green=2))["images"] == 2
    assert not Path("ran").exists()


def test_classifier_learn_matches_learn_function(model_directory, write_update, image_directory):
    new_images, classifier = write_update(green=6, cyan=6), cl_prompts.load(model_directory)
    assert classifier.learn(new_images, epochs=3) == cl_prompts.learn(
        model_directory, new_images, epochs=3
    )
    classifier.save("copy")
    files = sorted(image_directory.glob("test/*/0.png"))
    for directory in (model_directory, "copy"):
        assert_identical(
            cl_prompts.load(directory).probabilities(files), classifier.probabilities(files)
        )
    assert_close(classifier.probabilities(files).sum(dim=1), torch.ones(7))


def test_interrupted_update_leaves_classifier_unchanged(model_directory, write_update, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    classifier = cl_prompts.load(model_directory)
    before = copy_state_dict(classifier.model)
    monkeypatch.setattr(PromptStrategy, "_after_update", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier.learn(write_update(green=6, red=6))
    assert_identical(copy_state_dict(classifier.model), before)
    assert (classifier.class_names, len(classifier.learned_images)) == (["blue", "red"], 20)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "holds no images"),
        (["1.png"], "same class, pass --label"),
        (["kiwi/monday/1.png", "kiwi/tuesday/1.png"], "'kiwi'.*'monday', 'tuesday'"),
        (["Red/1.png"], "'Red' nearly matches .* class 'red'"),
        (["train/kiwi/1.png", "test/blu/1.png"], "no training images.*Did you mean blue"),
        (["kiwi/1.png", "kiwi/empty.jpg"], "Cannot read the image .*empty.jpg"),
    ],
)
def test_invalid_directory_is_rejected_without_changes(
    files, message, model_directory, image_directory
):
    Path("new").mkdir()
    for name in files:
        Path("new", name).parent.mkdir(parents=True, exist_ok=True)
        content = b"" if "empty" in name else (image_directory / "test/green/0.png").read_bytes()
        Path("new", name).write_bytes(content)
    before = read_files(model_directory)
    with pytest.raises(UserError, match=message):
        cl_prompts.learn(model_directory, "new")
    assert read_files(model_directory) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": "ncm"}, "head is qda. It was fixed"),
        ({"strategy": "frozen"}, "learns with coda-lora"),
        ({"shots": 3}, "a setting of `run`"),
        ({"epoch": 3}, "Did you mean epochs"),
    ],
)
def test_inapplicable_setting_is_rejected(arguments, message, model_directory, write_update):
    with pytest.raises(UserError, match=message):
        cl_prompts.learn(model_directory, write_update(green=2), **arguments)
