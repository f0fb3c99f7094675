import json
from pathlib import Path

import pytest

import cl_prompts
from cl_prompts import UserError, recipes
from cl_prompts.cli.options import parse_assignment
from cl_prompts.laws.synthetic_images import write_synthetic_images
from cl_prompts.sweeps.grid import list_trials
from tests.builders import read_files
from tests.cli.test_commands import invoke_cli


@pytest.fixture
def grid(backbone):
    """Two runs. The first fails, as its backbone has no block 9."""
    write_synthetic_images(Path("photos"), 5, ["red", "blue"])
    Path("grid.toml").write_text(
        f"""strategies = ["coda"]
        scenarios = ["folder"]
        set = {{ backbone = {json.dumps(backbone)}, epochs = 1 }}
        vary.prompt_blocks = [[9], [1]]"""
    )
    return "sweep grid.toml --data photos"


def test_sweep_reports_after_a_failure_and_retries_only_the_failed_run(grid):
    result = invoke_cli(grid, "--device", "cpu", "--device", "cpu")
    assert result.exit_code == 1
    assert "Cannot prompt the blocks [9]" in result.stderr and "1 of 2 runs failed" in result.stderr
    assert "prompt_blocks=[1]" in Path(result.stdout.strip()).read_text()

    files = read_files(Path("runs"))
    (pending,) = invoke_cli(grid, "--dry-run").stdout.splitlines()
    assert "prompt_blocks=[9]" in pending
    assert "holds another run: lr is" in invoke_cli(grid, "--set", "lr=0.5").stderr
    write_synthetic_images(Path("photos"), 2, ["green"])
    assert "images or their classes have changed" in invoke_cli(grid).stderr
    assert read_files(Path("runs")) == files


def test_sweep_runs_through_submitit(grid):
    Path("grid.toml").write_text(Path("grid.toml").read_text().replace("[9], ", ""))
    slurm_parameters = {"cluster": "local", "gpus_per_node": None}
    outcome = cl_prompts.sweep("grid.toml", data="photos", seeds=[3], slurm=slurm_parameters)
    assert [directory.name for directory in outcome["finished"]] == ["seed-3"]
    assert outcome["report"].exists() and not outcome["failed"]


@pytest.mark.parametrize("name", recipes.list_builtin_recipes("sweep"))
def test_builtin_sweep_commands_round_trip_their_overrides(name):
    trials = list_trials(name, Path("out"), Path("data"), {}, [0])
    assert len(trials) > 1
    for trial in trials:
        assignments = [
            part.removeprefix("--set=") for part in trial.build_command() if "--set=" in part
        ]
        assert dict(map(parse_assignment, assignments)) == trial.overrides


def test_run_count_above_limit_is_refused_before_expansion():
    values = list(range(1, 101))
    axes = "".join(f"vary.{key} = {values}\n" for key in ("lr", "epochs", "batch_size"))
    Path("grid.toml").write_text(f'strategies = ["unknown"]\nseeds = {values}\n{axes}')
    with pytest.raises(UserError, match="100000000 runs, above the limit of 10000"):
        cl_prompts.sweep("grid.toml")


def test_grids_expand_to_a_deduplicated_union_of_products():
    Path("sub").mkdir()
    Path("sub/custom.toml").write_text('extends = "coda"')
    Path("sub/grid.toml").write_text(
        """strategies = ["coda", "custom.toml"]
        seeds = [0, 1]
        set.epochs = 7
        [[grids]]
        set.epochs = 7
        vary = { lr = [0.1, 0.2], clip_norm = [1, "none"] }
        [[grids]]
        vary = { clip_norm = [1], lr = [0.2, 0.3] }
        [[grids]]
        set.flip = false"""
    )
    trials = list_trials("sub/grid.toml", Path("out"), None, {}, [])
    assert len({trial.directory for trial in trials}) == len(trials) == 2 * 2 * (4 + 1 + 1)
    assert {trial.settings.clip_norm for trial in trials} == {1, None}
    assert {trial.settings.epochs for trial in trials} == {7}
    assert trials[-1].directory.path == Path("out/digits-5/custom,flip=False/seed-1")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('strategies = ["coda"]\nvary.rate = [1]', "Unknown setting 'rate'"),
        ('strategies = ["coda"]\nvary.lr = 1', "Bad setting vary"),
        ("", "grid.toml is empty"),
        ('strategy = ["coda"]', "Did you mean strategies"),
        ('strategies = ["coda"]\nreport.columns = ["forgeting"]', "Did you mean forgetting"),
        ('strategies = ["coda"]\nreport.names.coda = ""', "Bad setting names"),
        ('strategies = ["coda"]\nreport = 1', "report must be a table"),
        ('strategies = ["coda"]\n[report]\nseeds = [1]', "move seeds above"),
        ('strategies = ["coda", "cod"]', "Unknown strategy 'cod'"),
    ],
)
def test_invalid_grid_is_rejected_before_any_run(lines, message):
    Path("grid.toml").write_text(lines)
    with pytest.raises(UserError, match=message):
        cl_prompts.sweep("grid.toml")
    assert not Path("runs").exists()
