"""Published scores, for runs that follow the paper's protocol."""

import tomllib
from pathlib import Path

from cl_prompts import recipes
from cl_prompts.reporting.comparison.runs import Run
from cl_prompts.settings import RUNTIME_SETTINGS

_PUBLISHED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def get_published_scores(run: Run) -> dict[str, dict[str, float]]:
    """Return the scores by source, or {} unless `run` has the recipe's settings and test set."""
    strategy, scenario = run.results["strategy"], run.results["scenario"]
    by_source = {
        table["source"]: table["scores"][strategy][scenario]
        for table in _PUBLISHED["tables"]
        if scenario in table["scores"].get(strategy, {})
    }
    if not by_source:
        return {}
    recipe = recipes.resolve_settings(strategy, scenario, {})
    actual, expected = run.settings, recipe.model_dump(exclude={*RUNTIME_SETTINGS, "precision"})
    if any(actual.get(key) != value for key, value in expected.items()):
        return {}
    if run.results.get("images", {}).get("test") != _PUBLISHED["test_images"][recipe.dataset]:
        return {}
    if recipe.split == "base-to-novel":
        names = "base", "novel", "harmonic_mean"
        return {source: dict(zip(names, row, strict=True)) for source, row in by_source.items()}
    name = "accuracy" if recipe.tasks == 1 else "final_accuracy"
    return {source: {name: score} for source, score in by_source.items()}
