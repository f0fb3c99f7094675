"""The `state_dict` of a strategy's plugins, with adapters for Avalanche's Replay, EWC and LwF."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from avalanche.benchmarks.utils import concat_datasets
from avalanche.training import storage_policy as buffers
from avalanche.training.plugins import EvaluationPlugin, EWCPlugin, LwFPlugin, ReplayPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from avalanche.training.utils import ParamData

from cl_prompts.plugins.replay import ReservoirReplayPlugin


@dataclass
class PluginAdapter:
    """The state of `plugin`, which changes only between tasks. It loads after `strategy`'s."""

    plugin: Any
    strategy: Any
    train_stream: Sequence[Any]


class _EwcAdapter(PluginAdapter):
    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                task: {key: value.data for key, value in table.items()}
                for task, table in getattr(self.plugin, name).items()
            }
            for name in ("saved_params", "importances")
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = self.strategy.device
        for name in ("saved_params", "importances"):
            for task, table in state[name].items():
                getattr(self.plugin, name)[task] = {
                    key: ParamData(key, init_tensor=tensor.to(device), device=device)
                    for key, tensor in table.items()
                }


class _LwfAdapter(PluginAdapter):
    def state_dict(self) -> dict[str, Any]:
        lwf = self.plugin.lwf
        classes = {task: list(labels) for task, labels in lwf.prev_classes_by_task.items()}
        return {"task_count": lwf.expcount, "classes": classes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        lwf = self.plugin.lwf
        lwf.expcount = state["task_count"]
        lwf.prev_classes_by_task.update({task: set(c) for task, c in state["classes"].items()})
        if lwf.expcount:  # the teacher is the model as the last task left it
            lwf.prev_model = copy.deepcopy(self.strategy.model).train()


class _ReplayAdapter(PluginAdapter):
    """Stores the ids of the buffer's samples, and no image."""

    POLICIES = (
        buffers.ReservoirSamplingBuffer,
        buffers.ExperienceBalancedBuffer,
        buffers.ClassBalancedBuffer,
    )

    def state_dict(self) -> dict[str, Any]:
        policy = self.plugin.storage_policy
        groups = getattr(policy, "buffer_groups", {0: policy})
        return {
            key: {
                "max_size": group.max_size,
                "sample_ids": list(group.buffer.sample_ids) if len(group.buffer) else [],
                "weights": group._buffer_weights,
            }
            for key, group in groups.items()
        }

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        policy = self.plugin.storage_policy
        dataset = concat_datasets([experience.dataset for experience in self.train_stream])
        for key, stored in state.items():
            group = policy
            if hasattr(policy, "buffer_groups"):
                group = buffers.ReservoirSamplingBuffer(stored["max_size"])
                policy.buffer_groups[key] = group
            group.buffer = dataset.subset(stored["sample_ids"])
            group._buffer_weights = stored["weights"]
        policy._num_exps, policy.seen_classes = len(state), set(state)  # each policy reads one


class _ReservoirAdapter(PluginAdapter):
    """Stores the task and the index of each image in the buffer, and no image."""

    def state_dict(self) -> dict[str, Any]:
        return {"entries": [list(each) for each in self.plugin.entries]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trained_count = self.strategy.clock.train_exp_counter
        self.plugin.datasets = [self.train_stream[task].dataset for task in range(trained_count)]
        self.plugin.entries = [tuple(each) for each in state["entries"]]


def get_stateful_plugins(strategy: Any, train_stream: Sequence[Any]) -> dict[str, Any]:
    """Return the plugins and metrics of `strategy` that have a `state_dict`, or their adapters."""
    stateful: dict[str, Any] = {}
    for plugin in (*strategy.plugins, *strategy.evaluator.metrics):
        key = type(plugin).__name__
        key += f"_{len(stateful)}" if key in stateful else ""
        if hasattr(plugin, "state_dict"):
            stateful[key] = plugin
        elif adapter_class := _find_adapter_class(plugin):
            stateful[key] = adapter_class(plugin, strategy, train_stream)
    return stateful


def list_history_plugins(strategy: Any) -> list[Any]:
    """Return the plugins of `strategy` through which earlier tasks may affect training."""
    return [p for p in _list_added_plugins(strategy) if not getattr(p, "stateless", False)]


def list_unsaved_plugins(strategy: Any, within_task: bool = False) -> list[str]:
    """Name the plugins that a checkpoint after a task, or one `within_task`, would reset.

    `stateless` is a promise about tasks, so a user's plugin may still have state within one.
    """
    candidates = list_history_plugins(strategy)
    if within_task:
        candidates = [p for p in _list_added_plugins(strategy) if not is_builtin(p)]
    return [
        type(plugin).__name__
        for plugin in candidates
        if not (hasattr(plugin, "state_dict") or _find_adapter_class(plugin))
    ]


def is_builtin(instance: object) -> bool:
    """Return whether the class of `instance` is one of this package."""
    return type(instance).__module__.startswith("cl_prompts.")


def _list_added_plugins(strategy: Any) -> list[Any]:
    return [
        p for p in strategy.plugins if not isinstance(p, Clock | EvaluationPlugin | PeriodicEval)
    ]


def _find_adapter_class(plugin: Any) -> type[PluginAdapter] | None:
    """A subclass may add state, so only the exact classes have an adapter."""
    if type(plugin) is ReplayPlugin and type(plugin.storage_policy) in _ReplayAdapter.POLICIES:
        return _ReplayAdapter
    adapters = {
        EWCPlugin: _EwcAdapter,
        LwFPlugin: _LwfAdapter,
        ReservoirReplayPlugin: _ReservoirAdapter,
    }
    return adapters.get(type(plugin))
