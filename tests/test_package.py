"""The package as a whole: its layers, its start-up and its wheel."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cl_prompts import heads
from cl_prompts.registry import METHOD_MODULES
from cl_prompts.settings import HEADS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "cl_prompts"

# A module may import from its own layer and from those before it.
LAYERS = [
    {"utils"},
    {"settings", "registry", "recipes"},
    {"backbones"},
    {"prompts", "heads", "data"},
    {"methods", "model", "storage"},
    {"training", "tta", "grounding"},
    {"strategies", "plugins", "scenarios", "reporting"},
    {"runner"},
    {"api", "sweeps"},
    {"cli", "laws", "__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def list_imports():
    """Yield the importing subpackage and the components of the imported name, for each import."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    yield part, f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True, **options
    )


def test_no_layer_imports_a_higher_one():
    for part, (top, *rest) in list_imports():
        if top == "cl_prompts" and rest and rest[0] != "__version__":
            assert LEVEL[rest[0]] <= LEVEL[part], f"{part} imports {rest[0]}"
        if top == "avalanche":
            assert LEVEL[part] >= LEVEL["strategies"], f"{part} imports Avalanche"
        if top in ("timm", "open_clip", "transformers"):
            assert part == "backbones", f"{part} imports {top}"


def test_modules_have_no_import_cycle():
    """Imports inside functions count. Those for type checking, which never run, do not."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        statements = ast.parse(path.read_bytes()).body
        executed = [s for s in statements if not ast.unparse(s).startswith("if TYPE_CHECKING")]
        for node in ast.walk(ast.Module(executed, [])):
            if isinstance(node, ast.ImportFrom) and node.module in paths:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(paths)


def test_no_code_branches_on_a_method_name_or_a_head_type():
    names = {*METHOD_MODULES, *HEADS}
    head_classes = {name for name in heads.__all__ if name.endswith("Head")}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "storage/migrations.py"}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            parts = list(ast.walk(node)) if isinstance(node, ast.Compare | ast.Call) else []
            if isinstance(node, ast.Compare) and re.search(
                "method|head|strategy", ast.unparse(node)
            ):
                assert not names & {p.value for p in parts if isinstance(p, ast.Constant)}, path
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                assert not head_classes & {p.id for p in parts if isinstance(p, ast.Name)}, path


@pytest.mark.parametrize("line", ["--help", "run --help", "list", "show coda"])
def test_help_and_listing_import_no_slow_library(line):
    timings = run_python("-X", "importtime", "-m", "cl_prompts", *line.split(), cwd=ROOT).stderr
    imported = {row.rpartition("|")[2].strip() for row in timings.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "avalanche", "timm", "wandb", "numpy"}


def list_command_imports(*arguments):
    """Run `clprompts` as a process, and return the modules that it has imported when it exits."""
    program = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules));"
        "runpy.run_module('cl_prompts', run_name='__main__')"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = run_python("-c", program, *arguments, env=environment)
    assert "leaked" not in process.stderr  # an extension module's report at shutdown
    return set(process.stdout.split())


def test_learn_and_predict_import_no_library_that_they_do_not_use(backbone, image_directory):
    unused = {"gdown", "matplotlib", "open_clip", "scipy", "sklearn", "tensorboard", "wandb"}
    unused |= {"torchmetrics", "transformers"}
    options = "--backbone", backbone, "--strategy", "coda", "--set", "epochs=1"
    imported = list_command_imports("learn", "model", image_directory / "test", *options)
    assert "avalanche" in imported
    assert not imported & unused
    imported = list_command_imports("predict", "model", image_directory / "test")
    assert "timm" in imported
    assert not imported & (unused | {"avalanche", "sympy", "torch._dynamo"})


def test_libraries_work_with_their_imports_deferred():
    program = """
import gc, sys
from cl_prompts.utils.deferred_imports import DEFERRED_IMPORTS, install_import_hook
install_import_hook()
import open_clip, timm, torch
from avalanche.evaluation import metric_results, metric_utils, metrics
assert DEFERRED_IMPORTS.keys() <= sys.modules.keys() and gc.isenabled()
assert not {"matplotlib", "torch._dynamo", "transformers"} & sys.modules.keys()
figure = metric_utils.default_cm_image_creator(torch.eye(2))
assert isinstance(figure, metric_results.Figure) and not isinstance(1, metric_results.Figure)
assert type(figure) is sys.modules["matplotlib.figure"].Figure
"""
    run_python("-c", program, cwd=ROOT)


def test_python_api_leaves_imports_and_garbage_collection_unchanged():
    program = """
import gc, sys
import cl_prompts, cl_prompts.cli
cl_prompts.describe
assert gc.isenabled() and not gc.get_freeze_count()
assert not any("cl_prompts" in type(finder).__module__ for finder in sys.meta_path)
"""
    run_python("-c", program, cwd=ROOT)


def test_the_wheel_holds_every_module_and_runs_outside_the_checkout(backbone, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*-info"))
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    shutil.rmtree(source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    assert {path.relative_to(ROOT).as_posix() for path in PACKAGE.rglob("*.py")} < names
    assert all(name.startswith(("cl_prompts/", "clprompts-")) for name in names)

    line = f"run coda --backbone {backbone} --shots 4 --test-shots 2 --set image_size=16"
    program = "import cl_prompts.cli as cli; print(cli.__file__); cli.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = run_python("-c", program, *line.split(), env=environment).stdout
    assert printed.startswith(str(tmp_path / "site"))
    assert "Final accuracy" in printed
