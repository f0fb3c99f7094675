"""The manual: its generated page, commands, links and examples."""

import re
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from PIL import Image

import cl_prompts
from cl_prompts import laws, recipes
from cl_prompts.backbones import loading
from cl_prompts.cli import main
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.registry import METHOD_MODULES, find_method
from cl_prompts.settings import Settings
from tests import settings_page
from tests.builders import get_small_settings, save_backbone

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def read_page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def find_code_blocks(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)


def list_options(command_name):
    return [each for each in main.commands[command_name].params if isinstance(each, click.Option)]


def test_settings_page_is_up_to_date():
    expected = settings_page.format_page()
    assert read_page("settings.md") == expected, "Run `python -m tests.settings_page`."


@pytest.mark.parametrize("method", METHOD_MODULES)
def test_every_setting_has_a_description_and_a_row(method):
    page = read_page("settings.md")
    for name, field in find_method(method).settings.model_fields.items():
        # A method may redeclare a common setting to change only its default.
        description = field.description or Settings.model_fields.get(name, field).description
        assert description, name
        assert re.search(rf"^\| `{name}` \| .* \| {re.escape(description)}", page, re.MULTILINE)


def test_help_shows_the_description_of_each_setting_option():
    output = CliRunner().invoke(main, ["run", "--help"]).output
    names = {option.name for option in list_options("run")} & Settings.model_fields.keys()
    assert {"epochs", "head", "fast"} <= names
    for name in names:
        description = Settings.model_fields[name].description.replace("`", "")
        assert "".join(description.split()) in "".join(output.split()), name


@pytest.mark.parametrize(
    ("command_name", "page_name"),
    [
        ("run", "commands.md"),
        ("learn", "classifier.md"),
        *(
            (name, "classifier.md")
            for name in ("predict", "evaluate", "calibrate", "rename", "remove")
        ),
        ("export", "export.md"),
        ("ground", "grounding.md"),
        ("sweep", "sweeps.md"),
        ("report", "reports.md"),
    ],
)
def test_every_option_is_documented(command_name, page_name):
    documented = set(re.findall(r"`(--[a-z\d-]+)", read_page(page_name)))
    assert not {option.opts[0] for option in list_options(command_name)} - documented


def test_sweep_example_is_valid():
    Path("mine.toml").write_text(find_code_blocks("sweeps.md", "toml")[0])
    assert len(cl_prompts.sweep("mine.toml", dry_run=True)["left"]) == (2 * 2 + 1) * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_existing_options_and_recipes(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    for line in re.findall(r"^clprompts (.*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        parser = main.commands[name].make_parser(click.Context(main.commands[name]))
        values = parser.parse_args(arguments)[0]
        for kind in ("strategy", "scenario"):
            if isinstance(recipe := values.get(kind), str) and re.fullmatch(r"[a-z\d+-]+", recipe):
                assert recipe in recipes.list_builtin_recipes(kind), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_file_is_quoted_verbatim(path):
    assert path.read_text(encoding="utf-8") in find_code_blocks("extending.md")


def test_python_examples_run(monkeypatch):
    small_backbone = save_backbone(Path("vit"), patch_size=16, img_size=112)
    load_model = loading.load_library_model
    monkeypatch.setattr(loading, "_fetch_timm_weights", lambda *args: Path("vit/model.safetensors"))
    monkeypatch.setattr(loading, "load_library_model", lambda *args: load_model(small_backbone))
    Image.new("L", (8, 8)).save("seven.png")
    write_synthetic_images(Path("more-digits"), 2, ["red"])
    write_synthetic_images(Path("letters"), 2, ["blue"])
    namespace = {}
    pages = "python.md", "avalanche.md", "streams.md", "test-time.md"
    exec("\n".join(block for page in pages for block in find_code_blocks(page)), namespace)
    assert namespace["logits"].shape == (1, 10)
    assert cl_prompts.load("digits-model").class_names[10:] == ["red", "blue"]
    assert len(namespace["accuracy"].result()) == 5
    assert namespace["shallow"].model.tower is namespace["deep"].model.tower
    test_count = len(namespace["benchmark"].test_stream[0].dataset)
    assert namespace["tuning"].tallies[0].tuned.images == test_count
    assert len(namespace["replaying"].model.task_classes) == 2


def test_extending_examples_run(backbone, image_directory):
    router, *_, strategy, law_test = find_code_blocks("extending.md")
    Path("softmax_router.py").write_text(router)
    namespace = {}
    exec(law_test, namespace)
    namespace["test_my_method"](laws.LAWS[2])
    Path("distilled.py").write_text(router + strategy)
    results = cl_prompts.run(
        "distilled.py", "folder", data=image_directory, **get_small_settings(backbone)
    )
    assert results["final_accuracy"] > 90


def test_every_law_is_documented():
    assert not [law for law in laws.LAWS if f"`{law.__name__}`" not in read_page("extending.md")]
