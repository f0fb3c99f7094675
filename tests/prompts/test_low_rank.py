"""`LowRankPrompts` and `WeightUpdate`: the merged weights against the pools' own outputs."""

import copy
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from cl_prompts.backbones import Adapter, NormReset, load_backbone
from cl_prompts.laws.isolation import assert_identical, copy_state_dict
from cl_prompts.model import build_model
from cl_prompts.prompts import LinearRouter, LowRankPrompts, normal
from cl_prompts.settings import ModelSettings
from cl_prompts.settings.types import LayerSite
from cl_prompts.utils.errors import UserError
from tests.builders import draw_images

LINEAR_SITES = [site for site in get_args(LayerSite) if site != "mlp"]
IMAGES = draw_images(3)


def build_low_rank_model(backbone, task_count=2, sites=LINEAR_SITES, precision="fp32"):
    """Return a model with random groups, whose last task has started but not finished."""
    tower = load_backbone(backbone, device="cpu", precision=precision)
    prompts = LowRankPrompts(tower)
    for block in (0, 1, len(tower.blocks) - 1):
        for site in sites:
            router = LinearRouter(prompts.get_input_width(site))
            options = {"size": 2, "per_task": True, "location": site, "start": normal(0.3)}
            prompts.add_pool(router, blocks=[block], **options)
    model = build_model(tower, prompts, ModelSettings(head="linear"))
    for task in range(task_count):
        model.start_task([task])
    return model


def encode(model):
    return model.encode(IMAGES)[0]


def encode_unmerged(model):
    with model.prompts.expose_pools():
        return encode(model)


def count_flops(function):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("site", LINEAR_SITES)
@pytest.mark.parametrize("kind", ["backbone", "clip"])
def test_merged_equals_unmerged_and_leaves_the_tower_unchanged(site, kind, request):
    model = build_low_rank_model(request.getfixturevalue(kind), sites=[site])
    tower, state = model.tower, copy_state_dict(model.tower)
    expected = encode_unmerged(model)
    assert (expected - tower(tower.embed_tokens(IMAGES))).abs().max() > 1e-2
    assert_close(encode(model), expected)
    model.prompts.finish_task(None)
    assert_close(encode(model), expected)
    assert_identical(tower.state_dict(), state)


def test_gradients_equal_the_unmerged_ones_after_an_inference_mode_pass(backbone):
    model = build_low_rank_model(backbone)
    with torch.inference_mode():
        encode(model)
    trained = [parameter for parameter in model.prompts.parameters() if parameter.requires_grad]
    actual, expected = (
        torch.autograd.grad(function(model)[:, 0].sum(), trained)
        for function in (encode, encode_unmerged)
    )
    assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_merged_pass_has_the_plain_towers_operation_count(backbone):
    model = build_low_rank_model(backbone, task_count=5)
    plain_count = count_flops(lambda: model.tower(model.tower.embed_tokens(IMAGES)))
    model.prompts.prepare(model.tower)
    assert count_flops(lambda: encode(model)) > plain_count
    model.prompts.finish_task(None)
    model.prompts.prepare(model.tower)
    assert count_flops(lambda: encode(model)) == plain_count


def test_conversion_merges_again(backbone):
    model = build_low_rank_model(backbone)
    model.prompts.finish_task(None)
    expected = encode(model)
    assert_close(encode(model.to(torch.float64)), expected)


def test_bf16_weights_are_rounded_once(backbone):
    model = build_low_rank_model(backbone, sites=["qkv", "key"], precision="bf16")
    model.prompts.finish_task(None)
    block = model.tower.blocks[0]
    fused, key = (
        pool.components().T @ pool.router.keys() for pool in model.prompts.list_pools()[:2]
    )
    expected = block.qkv.weight.float() + fused + F.pad(key, (0, 0, len(key), len(key)))
    merged = block.merge_update(model.prompts.get_weight_updates()[0])
    assert_identical(merged.qkv.weight, expected.bfloat16())
    assert merged.qkv.bias is block.qkv.bias


def test_loading_into_a_copy_replaces_only_its_merged_weights(backbone):
    model, other = build_low_rank_model(backbone), build_low_rank_model(backbone)
    model.prompts.finish_task(None)
    expected = encode(model)
    copied = copy.deepcopy(model)
    assert_identical(encode(copied), expected)
    copied.load_state_dict(other.state_dict())
    assert_identical(encode(copied), encode(other))
    assert encode(copied).requires_grad  # the state was that of an unfinished task
    assert_identical(encode(model), expected)


@pytest.mark.parametrize(("location", "blocks"), [("mlp", [0]), ("tokens", [0]), ("key", [0, 1])])
def test_pool_that_cannot_merge_is_refused(location, blocks, backbone):
    prompts = build_low_rank_model(backbone).prompts
    with pytest.raises(UserError, match="serves one linear layer"):
        prompts.add_pool(LinearRouter(prompts.width), blocks=blocks, location=location)


@pytest.mark.parametrize("kind", ["backbone", "clip"])
def test_norm_reset_removes_the_final_gain_and_bias(kind, request):
    tower = load_backbone(request.getfixturevalue(kind), device="cpu", precision="fp32")
    norm = tower.readout.model.norm if kind == "backbone" else tower.readout.visual.ln_post
    tokens = tower.embed_tokens(IMAGES)
    reset = tower(tokens, {len(tower.blocks) - 1: NormReset()})
    assert_close(reset * norm.weight + norm.bias, tower(tokens))
    assert (reset - tower(tokens)).abs().max() > 1e-2


def test_adapter_can_request_all_tokens_of_the_last_block(backbone):
    tower, token_counts = load_backbone(backbone, device="cpu", precision="fp32"), []

    def record_tokens(tokens):
        token_counts.append(tokens.shape[1])
        return tokens.repeat(1, 1, 4)

    tokens = tower.embed_tokens(IMAGES)
    features = [tower(tokens, {5: Adapter("mlp_hidden", record_tokens, x)}) for x in (False, True)]
    assert token_counts == [1, 17]
    assert_close(*features)
