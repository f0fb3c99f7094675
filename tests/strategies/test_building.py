import pytest
import torch
from avalanche.training.plugins import EvaluationPlugin

from cl_prompts import UserError, strategies
from cl_prompts.backbones import load_backbone
from cl_prompts.laws.isolation import assert_identical, copy_state_dict
from cl_prompts.strategies import load_strategy
from tests.builders import allow_small_tasks

STRATEGY_CLASSES = {
    "coda": strategies.Coda,
    "coda-lora": strategies.CodaLora,
    "coda-plus": strategies.CodaPlus,
    "l2p": strategies.L2P,
    "dualprompt": strategies.DualPrompt,
    "vpt-deep": strategies.VPT,
    "frozen": strategies.Frozen,
    "finetune": strategies.Finetune,
}


@pytest.fixture
def build_arguments(backbone):
    tower = load_backbone(backbone, precision="fp32")
    return lambda: {"backbone": tower, "evaluator": EvaluationPlugin(loggers=[])}


@pytest.mark.parametrize("name", STRATEGY_CLASSES)
def test_class_defaults_match_the_recipe(name, build_arguments, stream):
    outcomes = []
    for strategy in (
        STRATEGY_CLASSES[name](**build_arguments()),
        load_strategy(name, **build_arguments()),
    ):
        schedule = strategy.train_epochs, strategy.train_mb_size
        strategy.train_epochs = 4
        schedule += (getattr(strategy.model.prompts, "min_classes", None),)
        vars(strategy.model.prompts).update(allow_small_tasks(name))
        torch.manual_seed(0)
        strategy.train(stream.train_stream[:2])
        outcomes.append((schedule, copy_state_dict(strategy.model)))
    assert outcomes[0][0] == outcomes[1][0]
    assert_identical(outcomes[0][1], outcomes[1][1])


@pytest.mark.parametrize("batch", [{"batch_size": 16}, {"train_mb_size": 16}])
def test_l2p_learning_rate_scales_with_batch_size(batch, build_arguments):
    assert load_strategy("l2p", **build_arguments(), **batch).settings.lr == pytest.approx(0.001875)
    assert load_strategy("l2p++", **build_arguments(), **batch).settings.lr == 1e-3


def test_scenario_selects_its_dataset_settings(build_arguments):
    strategy = load_strategy(
        "dualprompt", scenario="imagenet-r-10", copy_expert=False, **build_arguments()
    )
    options = strategy.model.prompts.options
    assert (strategy.train_epochs, strategy.settings.lr) == (50, 0.0025)
    assert (options["expert_length"], options["copy_expert"]) == (40, False)


def test_unused_arguments_are_rejected(build_arguments):
    with pytest.raises(UserError, match="Give shots to load_backbone or load_benchmark"):
        load_strategy("coda", shots=3, **build_arguments())
    with pytest.raises(UserError, match=r"new optimizer.*not an instance of SGD"):
        strategies.L2P(optimizer=torch.optim.SGD([torch.zeros(1)]), **build_arguments())


@pytest.mark.parametrize("key", ["head", "head_init", "key_loss", "schedule", "prompt_location"])
def test_unknown_choice_is_rejected(key, build_arguments):
    with pytest.raises(UserError, match=r"Unknown .* 'other'"):
        strategies.L2P(**build_arguments(), **{key: "other"})
