"""Methods from a user's own file or package."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import cl_prompts
from cl_prompts import UserError, laws, recipes
from cl_prompts.cli import main
from cl_prompts.runner.task_loop import TaskLoop
from tests.builders import get_small_settings

EXAMPLE = Path(__file__).parents[1] / "examples/softmax_router.py"
CUSTOM_STRATEGY = """
from cl_prompts.heads import LdaHead
from cl_prompts.strategies import PromptStrategy

class Custom(PromptStrategy):
    def __init__(self, *, backbone, temperature, **arguments):
        prompts = SoftmaxPrompts(backbone, temperature=temperature)
        super().__init__(backbone=backbone, prompts=prompts, **arguments)
        {}

method = Method(prompts=SoftmaxPrompts, settings=SoftmaxSettings, strategy=Custom)
"""


@pytest.fixture
def method_file():
    return Path(shutil.copy(EXAMPLE, "mine.py"))


@pytest.fixture
def arguments(backbone, image_directory):
    return get_small_settings(backbone, epochs=1) | {"data": image_directory}


def invoke_cli(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_the_example_is_short_documented_and_obeys_the_laws():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 40
    assert source in (EXAMPLE.parents[1] / "docs/extending.md").read_text(encoding="utf-8")
    laws.check(EXAMPLE, epochs=1)


def test_a_file_runs_with_its_added_settings(method_file, backbone, image_directory):
    line = (
        f"run mine.py --scenario folder --data {image_directory} --backbone {backbone} --epochs 1"
    )
    assert "mine on folder" in invoke_cli(f"{line} --set temperature=0.5 --out run").stdout
    assert json.loads(Path("run/results.json").read_text())["final_accuracy"] > 90
    model = cl_prompts.load("run/model", method=method_file)
    assert model.module.prompts.pools["0"].router.temperature == 0.5
    assert model.predict([image_directory / "test/red/0.png"]) == ["red"]
    assert "Did you mean temperature" in invoke_cli(f"{line} --set temprature=1").stderr


def test_a_saved_model_never_runs_the_file_that_it_names(method_file, arguments):
    cl_prompts.run(method_file, "folder", out="run", **arguments)
    method_file.write_text("open('ran', 'w')")
    with pytest.raises(UserError, match=r"'mine\.py'\. If you trust that file"):
        cl_prompts.load("run/model")
    assert not Path("ran").exists()


def test_an_edited_file_is_another_run(method_file, arguments):
    first = cl_prompts.run(method_file, "folder", **arguments)
    method_file.write_text(method_file.read_text().replace("size=10", "size=11"))
    second = cl_prompts.run(method_file, "folder", **arguments)
    assert second["parameters"]["trained"] > first["parameters"]["trained"]
    with pytest.raises(UserError, match="method_sha256 is"):
        cl_prompts.run(method_file, "folder", out=first["out"], **arguments)


def test_an_edit_during_a_run_does_not_reach_its_later_seeds(method_file, arguments, monkeypatch):
    run_tasks = TaskLoop.run_tasks

    def edit_and_run(*args):
        method_file.write_text("invalid Python")
        return run_tasks(*args)

    monkeypatch.setattr(TaskLoop, "run_tasks", edit_and_run)
    assert cl_prompts.run_seeds(method_file, "folder", seeds=[0, 1], **arguments)["seeds"] == [0, 1]


def test_a_routers_layers_depend_only_on_the_runs_seed(method_file, arguments):
    layer = "self.keys = GrowingRows(width); self.mix = __import__('torch').nn.Linear(width, 2)"
    method_file.write_text(method_file.read_text().replace("self.keys = GrowingRows(width)", layer))
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        cl_prompts.run(method_file, "folder", out=f"run-{global_seed}", **arguments)
    first, second = (Path(f"run-{n}/model/weights.safetensors").read_bytes() for n in (1, 2))
    assert first == second


@pytest.mark.parametrize(
    "header", ['extends = "mine.py"', 'extends = "frozen"\nmethod = "mine.py"']
)
def test_a_recipe_resolves_a_file_relative_to_itself(method_file, header):
    Path("sub").mkdir()
    method_file.rename("sub/mine.py")
    Path("sub/hot.toml").write_text(f"{header}\ntemperature = 2")
    settings = recipes.resolve_settings("sub/hot.toml", "imagenet-r-10", {})
    assert (settings.temperature, settings.epochs) == (2, 50)


def test_a_new_default_for_a_shared_setting_applies(method_file):
    method_file.write_text(method_file.read_text().replace("temperature: float", "lr: float"))
    assert recipes.resolve_settings("mine.py", "cifar100-10", {}).lr == 0.1


def test_an_entry_point_registers_a_strategy(arguments, monkeypatch, tmp_path):
    info = tmp_path / "site/external-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: external\nVersion: 1.0\n")
    entries = "[clprompts.strategies]\nsoft-1.5 = external:method\ncoda = external:method\n"
    (info / "entry_points.txt").write_text(entries)
    source = EXAMPLE.read_text().replace("Method(", "Method(recipe={'flip': False}, ")
    (tmp_path / "site/external.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site")

    assert invoke_cli("list").stdout.count("From external:method") == 1
    assert "external" not in sys.modules
    assert "flip = false" in invoke_cli("show soft-1.5 --scenario cifar100-10").stdout
    assert recipes.resolve_settings("coda", "folder", {}).pool_size == 100
    assert cl_prompts.run("soft-1.5", "folder", out="run", **arguments)["strategy"] == "soft-1.5"
    assert type(cl_prompts.load("run/model").module.prompts).__module__ == "external"
    del sys.modules["external"]


def test_an_entry_point_registers_the_documented_reader(
    backbone, image_directory, monkeypatch, tmp_path
):
    info = tmp_path / "site/readers-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: readers\nVersion: 1.0\n")
    entries = ["pets = readers:read_pets", "folder = readers:absent", "broken = operator:is_"]
    (info / "entry_points.txt").write_text("\n".join(["[clprompts.datasets]", *entries]))
    page = (Path(__file__).parents[1] / "docs/data.md").read_text(encoding="utf-8")
    (tmp_path / "site/readers.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.syspath_prepend(tmp_path / "site")
    Path("pets").mkdir()
    for path in image_directory.glob("train/*/*"):
        Path("pets", f"{path.parent.name}_{path.stem}.jpg").write_bytes(path.read_bytes())

    assert ", broken, pets\n" in invoke_cli("data").stdout
    assert "readers" not in sys.modules
    assert "7 classes" in invoke_cli("data pets --data pets").stdout
    assert "7 classes" in invoke_cli(f"data folder --data {image_directory}").stdout
    assert "returned a bool" in invoke_cli("data broken").stderr
    settings = get_small_settings(backbone, dataset="pets", data="pets", out="run")
    assert cl_prompts.run("frozen", "folder", **settings)["final_accuracy"] > 90
    assert len(cl_prompts.load("run/model").learned_images) == 7 * 6
    del sys.modules["readers"]


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("del method", "defines no `method = "),
        ("method = Method(prompts=SoftmaxPrompts, strategy=dict)", "must extend PromptStrategy"),
        (
            "method = Method(prompts=SoftmaxPrompts, strategy='cl_prompts.strategies:Frozen')",
            "builds Prompts, but its method names SoftmaxPrompts",
        ),
        (
            "SoftmaxSettings.get_prompt_options = lambda *_: {'temperature': 1j}",
            "options of SoftmaxPrompts cannot be saved",
        ),
    ],
)
def test_a_method_that_could_not_finish_is_refused_before_training(
    suffix, message, method_file, arguments
):
    method_file.write_text(method_file.read_text() + suffix)
    with pytest.raises(UserError, match=message):
        cl_prompts.run(method_file, "folder", out="run", **arguments)
    assert not Path("run").exists()


PROMPTS_WITH_NO_POOL = """
import torch
from cl_prompts.backbones import Tokens
from cl_prompts.prompts import Prompts
from cl_prompts.registry import Method

class OwnPrompts(Prompts):
    def __init__(self, tower):
        super().__init__(tower)
        self.gain = torch.nn.Parameter(torch.zeros(tower.width))
    {}

method = Method(prompts=OwnPrompts)
"""


def test_prompts_with_parameters_and_no_pool_train_and_reload(method_file, arguments):
    forward = "def forward(self, query): return {0: Tokens((self.gain * query)[:, None])}"
    method_file.write_text(PROMPTS_WITH_NO_POOL.format(forward))
    cl_prompts.run(method_file, "folder", out="run", **arguments)
    assert cl_prompts.load("run/model", method=method_file).module.prompts.gain.abs().min() > 0


@pytest.mark.parametrize(
    ("body", "message"),
    [("", "cannot reach the tower"), ("def forward(self, query): return {}", "got a gradient")],
)
def test_prompts_whose_parameters_would_not_train_are_refused(
    body, message, method_file, arguments
):
    method_file.write_text(PROMPTS_WITH_NO_POOL.format(body))
    with pytest.raises(UserError, match=message):
        cl_prompts.run(method_file, "folder", **arguments)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("self.model.statistics = type('Own', (LdaHead,), {})(32)", r"sets model\.statistics"),
        (
            "self.forward = lambda: -PromptStrategy.forward(self)",
            "differ from those of its `model`",
        ),
    ],
)
def test_a_head_that_would_not_reload_is_refused(statement, message, method_file, arguments):
    method_file.write_text(method_file.read_text() + CUSTOM_STRATEGY.format(statement))
    with pytest.raises(UserError, match=message):
        cl_prompts.run(method_file, "folder", out="run", **arguments)
    assert not Path("run/model").exists()
