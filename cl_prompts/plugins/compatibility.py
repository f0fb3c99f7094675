"""What Avalanche's plugins need in order to train a model that grows. See docs/avalanche.md."""

from collections.abc import Callable
from typing import Any

from avalanche.training import plugins
from avalanche.training.utils import zerolike_params_dict

from cl_prompts.utils.errors import UserError

_REFUSALS = {
    plugins.BiCPlugin: "it passes `verbose` to a scheduler, which torch no longer accepts",
    plugins.CoPEPlugin: "it replaces the last nn.Linear, which belongs to the frozen backbone",
    plugins.FeatureDistillationPlugin: "it reads `model.features`, which only its own models set",
    plugins.FromScratchTrainingPlugin: "it needs an optimizer with one parameter group",
    plugins.GDumbPlugin: "it replaces the model with a copy that lacks the earlier classes",
    plugins.LFLPlugin: "it needs a `BaseModel` whose last nn.Linear is the classifier",
    plugins.LRSchedulerPlugin: "it stays bound to one optimizer. Pass a factory as scheduler=",
    plugins.MIRPlugin: "it differentiates every parameter, and earlier tasks' are frozen",
    **dict.fromkeys(
        (plugins.CurrentDataNCMUpdate, plugins.MemoryNCMUpdate, plugins.NCMOracle),
        'it needs a model with an `NCMClassifier`. Use head="ncm"',
    ),
    **dict.fromkeys(
        (plugins.CurrentDataFeCAMUpdate, plugins.MemoryFeCAMUpdate, plugins.FeCAMOracle),
        'it needs a model with a `FeCAMClassifier`. Use head="fecam"',
    ),
}

# A test of the plugin and the strategy, and the reason for a refusal if it fails.
_REQUIREMENTS: dict[type, tuple[Callable[[Any, Any], bool], str]] = {
    plugins.CWRStarPlugin: (
        lambda plugin, strategy: (
            plugin.cwr_layer_name == "linear" and strategy.model.head.is_trainable
        ),
        'it needs cwr_layer_name="linear" and a trained head, such as head="linear"',
    ),
    plugins.EarlyStoppingPlugin: (
        lambda plugin, strategy: strategy.eval_every > 0,
        "it needs eval_every of at least 1, or it would read an earlier task's score",
    ),
    plugins.GenerativeReplayPlugin: (
        lambda plugin, strategy: bool(plugin.generator_strategy) and not plugin.is_weighted_replay,
        "it needs a generator_strategy, and is_weighted_replay=False, as weighted replay scores "
        "the generated labels against the logits of other images",
    ),
    plugins.GSS_greedyPlugin: (
        lambda plugin, strategy: strategy.micro_batch >= 2 * strategy.train_mb_size,
        "it clears the gradients of earlier micro-batches, so it needs micro_batch of at least "
        "twice train_mb_size",
    ),
    plugins.RARPlugin: (
        lambda plugin, strategy: not plugin.use_adversarial_replay,
        "it needs use_adversarial_replay=False, as torch.fx cannot trace the model",
    ),
    plugins.RWalkPlugin: (
        lambda plugin, strategy: strategy.model.head.is_trainable,
        'it takes gradients in evaluation mode, so it needs a trained head, such as head="linear"',
    ),
}


def validate_plugins(strategy: Any) -> None:
    """Raise `UserError` for a plugin that would fail or be silently wrong with `strategy`.

    A subclass may remove the cause, so only the exact classes are refused.
    """
    for plugin in strategy.plugins:
        reason = _REFUSALS.get(type(plugin))
        if (requirement := _REQUIREMENTS.get(type(plugin))) and not requirement[0](
            plugin, strategy
        ):
            reason = requirement[1]
        if reason:
            raise UserError(
                f"{type(plugin).__name__} cannot train {type(strategy).__name__}: {reason}."
            )


def align_parameter_tables(strategy: Any) -> None:
    """Give online EWC's and RWalk's tables an entry for each parameter, in the model's order.

    They assume that a model gains parameters only at its end, and before `train` is called.
    """
    model = strategy.model
    for plugin in strategy.plugins:
        if isinstance(plugin, plugins.EWCPlugin) and plugin.mode == "online":
            for task, table in plugin.importances.items():
                plugin.importances[task] = zerolike_params_dict(model) | table
        elif isinstance(plugin, plugins.RWalkPlugin):
            plugin.before_training(strategy)  # builds the tables of the current task again
            if plugin.exp_scores is not None:
                plugin.exp_scores = zerolike_params_dict(model) | plugin.exp_scores


def copy_aliased_parameters(strategy: Any) -> None:
    """Copy the earlier parameter values that Synaptic Intelligence keeps, before an update.

    On a CPU they are views of the live parameters, so its penalty would always be 0.
    """
    for plugin in strategy.plugins:
        if isinstance(plugin, plugins.SynapticIntelligencePlugin):
            for entry in (*plugin.ewc_data[0].values(), *plugin.syn_data["old_theta"].values()):
                entry.data = entry.data.clone()
