import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cl_prompts.backbones.kernels import onednn
from cl_prompts.backbones.kernels.int8 import enable_int8, is_int8_enabled
from cl_prompts.backbones.kernels.onednn import PackedLinear
from cl_prompts.backbones.tower import freeze_parameters
from tests.builders import build_small_strategy, draw_images, save_backbone

pytestmark = pytest.mark.skipif(not onednn._has_kernels(torch.float32), reason="needs x86")


@pytest.fixture(params=[nn.Identity(), nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=str)
def layers(request):
    reference = nn.Sequential(nn.Linear(256, 192), request.param)
    packed = PackedLinear(*copy.deepcopy(reference))
    freeze_parameters(packed)
    return packed, reference


def test_outputs_and_first_and_second_gradients_match_torch(layers):
    def compute_derivatives(layer):
        output = layer(rows.transpose(0, 1))
        (first,) = torch.autograd.grad(output.square().sum(), rows, create_graph=True)
        with torch.no_grad():
            fused = layer(rows)
        return output, fused, first, torch.autograd.grad(first.square().sum(), rows)

    rows = torch.randn(3, 40, 256, requires_grad=True)
    assert_close(*map(compute_derivatives, layers), atol=2e-5, rtol=1e-5)
    assert len(onednn._PACKED_WEIGHTS[layers[0]]._layouts) == 2


def test_packed_weight_is_refreshed_after_loading_copying_and_casting(layers):
    (packed, reference), rows = layers, torch.randn(120, 256)
    packed(rows)
    nn.init.normal_(reference[0].weight, std=0.1)
    packed.load_state_dict(reference[0].state_dict())
    for layer in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert_close(layer(rows), reference(rows), atol=2e-5, rtol=1e-5)
    assert_close(packed.bfloat16()(rows.bfloat16()).float(), reference(rows), atol=0.06, rtol=0.02)


def test_trainable_layer_gets_its_weight_gradient():
    layer = PackedLinear(nn.Linear(256, 192))
    layer(rows := torch.randn(120, 256)).sum().backward()
    assert_close(layer.weight.grad[0], rows.sum(dim=0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_error_of_each_token_is_independent_of_other_tokens(layers, dtype):
    if not onednn._has_kernels(dtype):
        pytest.skip("needs bf16")

    def compute_derivatives(layer, rows, direction):
        with enable_int8(True):
            output = layer(rows.requires_grad_())
        return output.float(), torch.autograd.grad(output, rows, direction)[0].float()

    packed, reference = layers[0].to(dtype), layers[1]
    rows, direction = torch.randn(3, 40, 256), torch.randn(3, 40, 192) * 1e-12
    rows[0], rows[1, 0], direction[0, 0] = rows[0] * 1000, 0, 0
    actual = compute_derivatives(packed, rows.to(dtype), direction.to(dtype))
    for quantized, exact in zip(
        actual, compute_derivatives(reference, rows, direction), strict=True
    ):
        error = (quantized - exact)[1:].norm(dim=-1) / exact[1:].norm(dim=-1)
        assert quantized.isfinite().all() and error.median() > 0.005 and error.max() < 0.04
    assert not onednn._PACKED_WEIGHTS[packed]._layouts and not is_int8_enabled()


def test_int8_products_of_the_largest_values_do_not_saturate():
    layer = PackedLinear(nn.Linear(64, 8, bias=False))
    nn.init.ones_(layer.weight)
    freeze_parameters(layer)
    with enable_int8(True):
        assert_close(layer(torch.ones(1, 64)), torch.full((1, 8), 64.0))
    assert onednn._PACKED_WEIGHTS[layer].quantized._layouts  # also for a single row


def test_int8_changes_only_the_training_steps(stream, tmp_path):
    backbone, models = save_backbone(tmp_path, embed_dim=192, depth=2), []
    for int8 in (False, True):
        strategy = build_small_strategy(
            "coda", backbone, int8_training=int8, optimizer="sgd", prompt_blocks=[0]
        )
        strategy.train(stream.train_stream[0])
        models.append(strategy.model.eval())
    exact, quantized = (model.training_head.weight for model in models)
    assert not exact.equal(quantized)
    assert_close(quantized, exact, atol=1e-3, rtol=0)
    models[0].load_state_dict(models[1].state_dict())
    assert models[0](draw_images(8)).equal(models[1](draw_images(8)))
