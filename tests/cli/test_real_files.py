"""The commands on real-world image formats, directory layouts and I/O errors."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cl_prompts
from cl_prompts.data.images import read_image
from cl_prompts.laws.isolation import assert_identical, copy_state_dict
from cl_prompts.scenarios import load_benchmark
from cl_prompts.scenarios.dataset import get_dataset_source
from cl_prompts.strategies import PromptStrategy
from tests.cli.test_commands import invoke_cli
from tests.grounding.conftest import causal_backbone  # noqa: F401

CLASSES = {"red panda": 40, "café": 120, "猫": 200, "lonely": 80}  # class name to brightness
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[0x0112] = 6
WRITERS = {
    ".PNG": lambda grey, path: grey.save(path, "PNG"),
    ".jpg": lambda grey, path: grey.convert("RGBA").save(path, "PNG"),
    ".gif": lambda grey, path: grey.convert("P").save(path),
    ".TIF": lambda grey, path: grey.convert("CMYK").save(path),
    ".tiff": lambda grey, path: Image.fromarray(np.asarray(grey, np.uint16) * 257).save(path),
    ".webp": lambda grey, path: grey.save(path, lossless=True),
    ".png": lambda grey, path: grey.rotate(90, expand=True).save(path, exif=ROTATED_EXIF),
}


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """The same pixels in a clean and a messy layout. One class has one image and no test set."""
    root, rng = tmp_path_factory.mktemp("files"), np.random.RandomState(0)
    for split, exported_split in (("train", "Train"), ("test", "valid")):
        for name, brightness in CLASSES.items():
            clean, messy = (
                root / "clean" / split / name,
                root / "messy/My export" / exported_split / name,
            )
            writers = list(WRITERS.items())[: int(split == "train") if name == "lonely" else None]
            for index, (suffix, save) in enumerate(writers):
                grey = Image.fromarray(rng.randint(brightness, brightness + 50, (20, 28), "u1"))
                for directory in (clean, messy / "day 1", messy / ".ipynb_checkpoints"):
                    directory.mkdir(parents=True, exist_ok=True)
                grey.convert("RGB").save(clean / f"{index}.png")
                save(grey, messy / f"day 1/{index} é{suffix}")
                for non_image in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
                    (messy / non_image).write_text("not an image")
                grey.save(messy / ".ipynb_checkpoints/0-checkpoint.png")
    (root / "messy/__MACOSX/Train").mkdir(parents=True)
    linked = root / "messy/My export/Train/猫"
    linked.symlink_to(linked.rename(root / "elsewhere"))
    return root


def test_run_learn_and_predict_match_on_irregular_files(data_root, backbone):
    outcomes = []
    for kind, test_split in (("clean", "test"), ("messy", "My export/valid")):
        data, options = data_root / kind, f"--backbone {backbone} --precision fp32"
        results = [
            invoke_cli(f"run coda --scenario folder --out {kind} {options} --tasks 2 --data", data),
            invoke_cli(f"learn {options} {kind}-model", data),
            invoke_cli(f"predict --json {kind}-model", data / test_split),
        ]
        assert [result.exit_code for result in results] == [0, 0, 0]
        rows = [json.loads(line) | {"path": ""} for line in results[2].stdout.splitlines()]
        models = [
            cl_prompts.load(directory).module for directory in (f"{kind}/model", f"{kind}-model")
        ]
        matrix = json.loads(Path(kind, "results.json").read_text())["accuracy_matrix"]
        outcomes.append((rows, matrix, list(map(copy_state_dict, models))))
    assert len(outcomes[0][0]) == 3 * len(WRITERS)
    assert outcomes[0][:2] == outcomes[1][:2]
    assert_identical(outcomes[0][2], outcomes[1][2])


def test_ground_matches_on_an_exif_rotated_file(data_root, causal_backbone):  # noqa: F811
    line = f"ground --backbone {causal_backbone} --box 0,0,14,20 --box 14,0,14,20 --json"
    clean, messy = (
        sorted(data_root.glob(f"{k}/**/café/**/6*.png"))[0] for k in ("clean/test", "messy/*/valid")
    )
    assert invoke_cli(line, messy, "dark").stdout == invoke_cli(line, clean, "dark").stdout != ""


def test_50_megapixel_image_is_read():
    Image.new("L", (8660, 5774), 77).save("large.jpg")
    assert read_image(Path("large.jpg")).getpixel((8659, 5773)) == (77, 77, 77)


def get_error_line(result):
    assert result.exit_code == 1
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert result.stderr.endswith(line + "\n")
    return line


def test_oversized_image_is_rejected_from_its_header(image_directory):
    shutil.copytree(image_directory / "test", "new")
    content = bytearray(Path("new/red/0.png").read_bytes())
    content[16:24] = struct.pack(">II", 20000, 20000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("new/red/two\nlines.png").write_bytes(content)
    line = get_error_line(invoke_cli("run frozen --scenario folder --data new"))
    assert r"two\nlines.png" in line and "exceeds limit of 178956970" in line


def test_truncated_listed_image_fails_before_the_run_starts(image_directory, backbone):
    shutil.copytree(image_directory, "task")
    for name, split in (("train800val200", "train"), ("test", "test")):
        Path(f"task/{name}.txt").write_text(f"{split}/red/0.png 0\n{split}/blue/0.png 1")
    Path("task/test/blue/0.png").write_bytes(
        (image_directory / "test/blue/0.png").read_bytes()[:200]
    )
    line = get_error_line(
        invoke_cli(f"run frozen --scenario vtab --data task --backbone {backbone}")
    )
    assert "test/blue/0.png" in line
    assert not Path("runs").exists()


def test_truncated_image_stops_only_a_run_that_uses_it(image_directory, backbone):
    shutil.copytree(image_directory, "photos")
    settings = {"data": "photos", "shots": 1, "image_size": 16}
    benchmark = load_benchmark("folder", **settings)
    used = {s.source for e in benchmark.train_stream for s in get_dataset_source(e.dataset).samples}
    path = min(set(Path("photos/train").glob("*/*.png")) - used)
    path.write_bytes(path.read_bytes()[:200])
    line = f"run frozen --scenario folder --data photos --backbone {backbone}"
    for command in (line, "data folder --data photos"):
        assert str(path) in get_error_line(invoke_cli(command))
    assert not Path("runs").exists()
    with pytest.raises(cl_prompts.UserError, match=path.name):
        load_benchmark("folder", **settings)
    assert invoke_cli(f"{line} --shots 1").exit_code == 0


def test_image_without_suffix_is_learned_and_predicted(image_directory, backbone):
    shutil.copytree(image_directory / "test", "new")
    Path("new/red/0.png").rename("new/red/download")
    Path("new/red/README").write_text("Photos")
    assert cl_prompts.learn("model", "new", backbone=backbone)["images"] == 21
    rows = map(json.loads, invoke_cli("predict --json model new/red").stdout.splitlines())
    assert {Path(row["path"]).name: row["label"] for row in rows} == dict.fromkeys(
        ["1.png", "2.png", "download"], "red"
    )
    for target in ("..", "missing"):
        Path("new/red/link").symlink_to(target)
        assert "new/red/link is a" in get_error_line(invoke_cli("predict model new/red"))
        Path("new/red/link").unlink()


def test_out_of_memory_error_names_micro_batch(image_directory, backbone, monkeypatch):
    monkeypatch.setattr(PromptStrategy, "forward", lambda self: torch.empty(2**60))
    line = f"run coda --scenario folder --data {image_directory} --backbone {backbone}"
    assert "micro_batch" in get_error_line(invoke_cli(line))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_disk_full_error_names_the_file(image_directory, backbone, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: Path("/dev/full").write_bytes(b"0"))
    line = get_error_line(invoke_cli(f"learn model {image_directory} --backbone {backbone}"))
    assert "No space left" in line and "model/model.json" in line
