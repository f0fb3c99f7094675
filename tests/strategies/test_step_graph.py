"""A captured step trains as the eager one: on a recording of CPU operators, and on any GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cl_prompts import UserError, recipes
from cl_prompts.strategies import stepping
from tests.builders import build_small_strategy
from tests.test_laws import CLIP_STRATEGIES


class RecordedGraph(TorchDispatchMode):
    """As a CUDA graph, it repeats operators on the same memory, and runs no Python of the step."""

    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        RecordedGraph.replay_count += 1
        for operator, args, kwargs, outputs in self.calls:
            results = operator(*args, **kwargs)
            if not any(each.alias_info for each in operator._schema.returns):
                for output, result in zip(*map(tree_leaves, (outputs, results)), strict=True):
                    if isinstance(output, torch.Tensor):
                        output.copy_(result)


@pytest.fixture
def recorded_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {"Stream": lambda: stream, "current_stream": lambda: stream}
    replacements |= {"stream": nullcontext, "graph": lambda graph, **options: graph}
    for name, replacement in (replacements | {"CUDAGraph": RecordedGraph}).items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(stepping, "_GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(RecordedGraph, "replay_count", 0)


def train_with_and_without_graph(name, backbone, stream, device="cpu", **settings):
    states = []
    settings |= {key: 0 for key in recipes.read_recipe("strategy", name) if key.endswith("dropout")}
    for uses_graph in (False, True):
        strategy = build_small_strategy(
            name, backbone, cuda_graph=uses_graph, epochs=2, batch_size=2, device=device, **settings
        )
        strategy.train(stream.train_stream[:2])
        states.append({key: each.detach() for key, each in strategy.model.named_parameters()})
    return states


NAMES = ["coda", "coda-lora", "dualprompt", "l2p", "vpt-deep", "finetune", "maple"]


@pytest.mark.parametrize("name", NAMES)
def test_replayed_steps_match_eager_steps(name, backbone, clip, stream, recorded_graphs):
    arguments = (clip, stream) if name in CLIP_STRATEGIES else (backbone, stream)
    settings = {"prompt_depth": 2} if name in CLIP_STRATEGIES else {}
    assert_close(*train_with_and_without_graph(name, *arguments, **settings), atol=1e-5, rtol=1e-4)
    assert RecordedGraph.replay_count >= 6


def test_change_of_resolution_captures_again(backbone, stream, recorded_graphs):
    settings = {"train_scale": 0.5, "full_size_share": 0.75}
    assert_close(*train_with_and_without_graph("coda", backbone, stream, **settings))
    assert RecordedGraph.replay_count == 2 * (20 - 3 * 3)  # 20 steps and three captures a task


def test_step_that_reads_from_the_device_is_refused(backbone, stream, recorded_graphs):
    strategy = build_small_strategy("coda", backbone, cuda_graph=True, batch_size=2)
    strategy.auxiliary_loss = lambda queries: queries.sum().item()
    with pytest.raises(UserError, match="cuda_graph cannot capture"):
        strategy.train(stream.train_stream[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", NAMES[:-1])
def test_cuda_graph_matches_eager_steps(name, backbone, stream):
    states = train_with_and_without_graph(name, backbone, stream, "cuda", optimizer="sgd")
    assert_close(*states, atol=1e-4, rtol=1e-3)
