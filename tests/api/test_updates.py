"""A crash, a full disk or a concurrent writer causes no data loss."""

import errno
import json
import multiprocessing
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

import cl_prompts
from cl_prompts import UserError
from cl_prompts.storage import model_files
from tests.builders import read_files

requires_fork = pytest.mark.skipif(os.name != "posix", reason="needs fork")
DISK_FUNCTIONS = ("fsync", "replace", "unlink", "rmdir")


def start_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def inject_fault(step, fault, patch, names=DISK_FUNCTIONS):
    """Run `fault` instead of call number `step` to any of the `os` functions in `names`."""
    calls = count()

    def wrap_call(call):
        return lambda *args, **kwargs: fault() if next(calls) == step else call(*args, **kwargs)

    for name in names:
        patch(os, name, wrap_call(getattr(os, name)))


@requires_fork
@pytest.mark.parametrize("is_new", [False, True])
def test_kill_at_any_save_step_leaves_one_complete_model(is_new, model_directory, write_update):
    old, new = cl_prompts.load(model_directory), cl_prompts.load(model_directory)
    new.learn(write_update(green=5, cyan=5))

    def save_until(step, directory):
        inject_fault(step, lambda: os._exit(9), setattr)
        new.save(directory)

    class_counts = []
    for step in count():
        directory = Path(f"killed-{step}")
        if not is_new:
            old.save(directory)
            new.revisions |= old.revisions
        (process := start_process(save_until, step, directory)).join()
        class_counts.append(
            len(cl_prompts.load(directory).class_names) if model_files.has_model(directory) else 0
        )
        if process.exitcode == 0:
            break
        assert process.exitcode == 9
        assert cl_prompts.learn(
            directory, write_update(pink=1), backbone=old.metadata.backbone.name
        )
        assert not list(directory.glob(".partial-*"))
    assert class_counts == sorted(class_counts)
    assert set(class_counts) == {0 if is_new else 2, 4}


@pytest.mark.parametrize("step", range(5))  # two new files, then three in previous/
def test_full_disk_leaves_directory_unchanged(step, model_directory, write_update, monkeypatch):
    def raise_no_space():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = read_files(model_directory)
    inject_fault(step, raise_no_space, monkeypatch.setattr, ["fsync"])
    with pytest.raises(OSError, match="No space"):
        cl_prompts.learn(model_directory, write_update(green=5))
    assert read_files(model_directory) == before


@requires_fork
def test_concurrent_writers_are_serialized(backbone, write_update):
    def learn_images(directory):
        cl_prompts.learn("model", directory, backbone=backbone)

    directories = [write_update(red=5, blue=5), write_update(green=5, cyan=5), write_update(pink=5)]
    for process in [start_process(learn_images, directory) for directory in directories]:
        process.join()
        assert process.exitcode == 0
    assert sorted(cl_prompts.load("model").class_names) == ["blue", "cyan", "green", "pink", "red"]


def test_save_rejects_stale_revision(model_directory, write_update):
    first, second = cl_prompts.load(model_directory), cl_prompts.load(model_directory)
    for colour in ("green", "cyan"):
        first.learn(write_update(**{colour: 2}))
        first.save(model_directory)
    second.learn(write_update(pink=2))
    with pytest.raises(UserError, match="changed since it was loaded"):
        second.save(model_directory)
    assert cl_prompts.load(model_directory).class_names == first.class_names


def test_reader_retries_when_model_is_replaced(model_directory, write_update, monkeypatch):
    writer, read_metadata = cl_prompts.load(model_directory), model_files._read_metadata
    writer.learn(write_update(green=2))

    def read_and_replace(directory):
        monkeypatch.setattr(model_files, "_read_metadata", read_metadata)
        old_metadata = read_metadata(directory)
        writer.save(model_directory)
        return old_metadata

    monkeypatch.setattr(model_files, "_read_metadata", read_and_replace)
    assert cl_prompts.load(model_directory).class_names == ["blue", "red", "green"]


def read_revision(model_directory):
    return model_files.read_model(model_directory).revision


def list_weights_directories(model_directory):
    return sorted(path.parent.name for path in model_directory.rglob("*.safetensors"))


def test_previous_version_is_kept_and_can_be_restored(
    model_directory, write_update, image_directory
):
    files = sorted(image_directory.glob("test/*/0.png"))
    for colour in ("green", "cyan"):
        revision = read_revision(model_directory)
        expected_logits = cl_prompts.load(model_directory).logits(files)
        cl_prompts.learn(model_directory, write_update(**{colour: 2}))
        # Saving an unchanged model does not replace previous/.
        cl_prompts.load(model_directory).save(model_directory)
        assert cl_prompts.load(model_directory / "previous").logits(files).equal(expected_logits)
        assert list_weights_directories(model_directory) == ["model", "previous"]
    with pytest.raises(UserError, match="is a previous version"):
        cl_prompts.learn(model_directory / "previous", write_update(pink=2))

    for path in model_directory.glob("previous/[!.]*"):
        shutil.copy(path, model_directory)
    assert read_revision(model_directory) == revision
    shutil.rmtree(model_directory / "previous")
    cl_prompts.learn(model_directory, write_update(pink=2))
    assert cl_prompts.load(model_directory).class_names == ["blue", "red", "green", "pink"]
    assert list_weights_directories(model_directory) == ["model", "previous"]


@requires_fork
@pytest.mark.parametrize("has_previous", [False, True])
def test_kill_preserves_replaced_version_and_next_writer_cleans_up(
    has_previous, model_directory, write_update
):
    # The starting point is a run's model/, whose weights file has no hash in its name.
    classifier, original = cl_prompts.load(model_directory), Path("original")
    model_files.create_model(original, classifier.metadata, classifier.model)
    if has_previous:
        cl_prompts.learn(original, write_update(pink=1))
    old_revision = read_revision(original)
    older_revision = read_revision(original / "previous") if has_previous else None
    classifier = cl_prompts.load(original)
    classifier.learn(write_update(green=2))

    def save_until(step):
        inject_fault(step, lambda: os._exit(9), setattr, ["replace", "unlink"])
        classifier.save(model_directory)

    for step in count():
        shutil.rmtree(model_directory)
        shutil.copytree(original, model_directory)
        (process := start_process(save_until, step)).join()
        previous = model_directory / "previous"
        previous_revision = read_revision(previous) if previous.exists() else None
        if read_revision(model_directory) == old_revision:
            assert previous_revision in (older_revision, old_revision)
        else:
            assert previous_revision == old_revision
        cl_prompts.load(model_directory).save(model_directory)
        assert (
            list_weights_directories(model_directory)
            == ["model", "previous"][: 1 + previous.exists()]
        )
        if process.exitcode != 9:
            break
    assert process.exitcode == 0 and step > 3


def test_update_preserves_user_files(model_directory, write_update):
    names = "weights.safetensors", "weights-0123456789ab.safetensors", ".partial-notes/a", "x/y"
    user_files = [model_directory / name for name in (*names, "previous/model.json")]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    with pytest.raises(UserError, match="previous was not written by clprompts"):
        cl_prompts.learn(model_directory, write_update(green=2))
    assert user_files.pop().read_text() == "user data"
    (model_directory / "previous").rename("backup")
    for colour in ("green", "cyan"):
        cl_prompts.learn(model_directory, write_update(**{colour: 2}))
    assert {path.read_text() for path in user_files} == {"user data"}


def test_wrong_weights_name_does_not_delete_weights(model_directory, write_update):
    path = model_directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights": "weights.safetensors"}))
    expected_files = read_files(model_directory)
    with pytest.raises(UserError, match=r"has no weights\.safetensors"):
        cl_prompts.learn(model_directory, write_update(green=2))
    assert read_files(model_directory) == expected_files


def test_corrupt_model_error_names_previous_version(model_directory, write_update):
    cl_prompts.learn(model_directory, write_update(green=2))
    (path,) = model_directory.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-8] + b"\x01" * 8)
    with pytest.raises(UserError, match=r"SHA-256.*run: clprompts undo .*model"):
        cl_prompts.load(model_directory)


def test_non_model_directory_is_not_modified(model_directory, write_update):
    image_directory = write_update(green=2, cyan=2)
    before = read_files(image_directory)
    with pytest.raises(UserError, match=r"holds cyan and no model\.json"):
        cl_prompts.learn(image_directory, image_directory)
    with pytest.raises(UserError, match="is a file"):
        cl_prompts.load(model_directory).save(image_directory / "green/0.png")
    assert read_files(image_directory) == before
