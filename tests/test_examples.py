"""The LoRA method, the head and the tutorial's sweep in examples/."""

import csv
import json
from pathlib import Path
from typing import get_args

import pytest
import torch
from click.testing import CliRunner
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError, laws
from cl_prompts.cli import main
from cl_prompts.data.images import read_image
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.settings.types import LayerSite
from tests.builders import get_small_settings

LORA, HEAD = (Path(__file__).parents[1] / f"examples/{n}.py" for n in ("lora", "manhattan_head"))
TRAINABLE_HEAD = """
from torch import nn
from cl_prompts.heads import LinearHead

class MlpHead(LinearHead):
    def __init__(self, width, *options):
        super().__init__(width, *options)
        self.hidden = nn.Linear(width, width)

    def forward(self, features):
        return super().forward(features + self.hidden(features).relu())

head = MlpHead
"""


def test_lora_has_at_most_40_lines_and_obeys_every_law():
    assert len(LORA.read_text().splitlines()) <= 40
    laws.check(LORA, epochs=1)


def test_lora_matches_the_equations_at_every_site(backbone):
    sites = list(get_args(LayerSite))
    laws.check(LORA, laws.LAWS[1], epochs=1, sites=sites, backbone=backbone)


def test_lora_trains_in_every_block_and_task(backbone, image_directory):
    settings = get_small_settings(backbone, tasks=2, data=image_directory)
    cl_prompts.run(LORA, "folder", out="run", **settings)
    prompts = cl_prompts.load("run/model", method=LORA).module.prompts
    locations = [(each.blocks, each.location) for each in prompts.placements]
    assert locations == [((block,), site) for block in range(6) for site in ("query", "value")]
    for pool in prompts.list_pools():  # components start at zero
        assert [bool(group.any()) for group in pool.components.groups] == [True, True]


def test_tutorial_sweep_writes_the_main_table(backbone):
    path = LORA.with_name("tutorial.toml")
    assert path.read_text() in (LORA.parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")
    write_synthetic_images(Path("data/groceries"), 5, ["red", "blue", "green", "pink"])
    write_synthetic_images(Path("data/objects"), 5, ["red", "blue", "green", "cyan"], seed=1)
    lines = [f"{p.parent.name}/{p.name},{p.parent.name}" for p in Path("data/objects").glob("*/*")]
    Path("data/objects/labels.csv").write_text("\n".join(["path,label", *lines]))

    settings = {"backbone": backbone, "image_size": None, "tasks": 2, "epochs": 1}
    outcome = cl_prompts.sweep(path, data="data", seeds=[0], **settings)
    assert (len(outcome["finished"]), outcome["failed"]) == (4 * 2, [])
    table = outcome["report"].with_name("main-table.csv").read_text()
    rows = list(csv.DictReader(table.splitlines()))
    assert [row["Method"] for row in rows] == ["Frozen", "L2P", "CODA-Prompt", "LoRA (ours)"]
    for label, pattern in (("Groceries", "*groceries"), ("Objects", "*objects*")):
        (results,) = Path("runs/tutorial").glob(f"{pattern}/lora/seed-0/results.json")
        expected = json.loads(results.read_text())["final_accuracy"]
        assert float(rows[-1][f"{label}: Accuracy"]) == expected


def test_a_head_file_trains_reloads_and_learns_more(backbone, image_directory):
    settings = get_small_settings(backbone, tasks=1, data=image_directory, head=str(HEAD))
    assert cl_prompts.run("coda", "folder", out="run", **settings)["accuracy"] > 90
    assert str(HEAD.parent) not in Path("run/model/model.json").read_text()
    with pytest.raises(UserError, match="If you trust that file, give its path as `head`"):
        cl_prompts.load("run/model")

    classifier = cl_prompts.load("run/model", head=HEAD)
    paths = sorted(image_directory.glob("train/*/*.png"))
    pixels = torch.stack([classifier.transform(read_image(path)) for path in paths])
    features = classifier.module.encode(pixels)[0]
    means = features.unflatten(0, (7, -1)).mean(dim=1)
    distances = (features[:, None] - means).abs().sum(dim=2)
    assert_close(classifier.logits(paths), -distances, rtol=1e-4, atol=1e-4)

    new_images = write_synthetic_images(Path("new"), 5, ["cyan"], seed=5)
    assert cl_prompts.learn("run/model", new_images, head=str(HEAD))["images"] == 5
    arguments = ["predict", "run/model", "new/cyan/0.png", "--head", str(HEAD), "--json"]
    assert json.loads(CliRunner().invoke(main, arguments).stdout)["label"] == "cyan"


@pytest.mark.parametrize("source", [HEAD.read_text(), TRAINABLE_HEAD], ids=["means", "trainable"])
def test_a_head_file_resumes_and_saves_exactly(source, backbone):
    Path("head.py").write_text(source)
    laws.check("coda", *laws.LAWS[-2:], head="head.py", epochs=1, backbone=backbone)


def test_an_edited_head_file_is_another_run(backbone, image_directory):
    settings = get_small_settings(backbone, tasks=1, data=image_directory, head="head.py")
    Path("head.py").write_text(HEAD.read_text())
    cl_prompts.run("frozen", "folder", out="run", **settings)
    Path("head.py").write_text(HEAD.read_text().replace("p=1", "p=2"))
    with pytest.raises(UserError, match="head_sha256 is"):
        cl_prompts.run("frozen", "folder", out="run", **settings)
    Path("head.py").write_text("head = dict")
    with pytest.raises(UserError, match="must set `head` to a subclass"):
        cl_prompts.run("frozen", "folder", **settings)
