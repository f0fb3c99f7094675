"""timm's `Eva` family. The oracle is timm's own model, with hooks for the insertions."""

from unittest.mock import patch

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cl_prompts.backbones import Adapter, Prefix, Tokens, WeightUpdate, load_backbone
from tests.backbones.builders import TIMM_VARIANTS, save_timm_variant
from tests.builders import WIDTH, draw_images


@pytest.fixture(scope="module", params=TIMM_VARIANTS)
def name(request, tmp_path_factory):
    return save_timm_variant(tmp_path_factory.mktemp("eva"), request.param)


def load_pair(name, **options):
    tower = load_backbone(name, **{"device": "cpu", "precision": "fp32"} | options)
    size = tower.origin.image_size
    return tower, timm.create_model(name, pretrained=True, num_classes=0, img_size=size).eval()


def assert_equal_with_gradients(actual, expected, inputs):
    direction = torch.randn_like(expected)
    pairs = [(x, *torch.autograd.grad(x, inputs, direction)) for x in (actual, expected)]
    assert_close(*pairs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [16, 24])
def test_features_match_timm(name, size):
    (tower, vit), pixels = load_pair(name, image_size=size), torch.rand(2, 3, size, size)
    assert_close(tower(tower.embed_images(pixels)), vit(pixels))
    assert_close(tower(tower.embed_tokens(pixels)), vit(pixels))


def test_bf16_features_are_close_to_timm(name):
    tower, vit = load_pair(name, precision="bf16")
    expected = vit(draw_images(2))
    assert (tower(tower.embed_images(draw_images(2))) - expected).norm() < 0.05 * expected.norm()


def test_reduced_scale_matches_timm_at_that_size_and_leaves_the_full_size_intact(name):
    tower, _ = load_pair(name)
    vit = timm.create_model(name, pretrained=True, num_classes=0, dynamic_img_size=True).eval()
    pixels = draw_images(2).requires_grad_()
    with torch.inference_mode():  # the cached rotation must still allow a backward pass
        tower(tower.embed_images(draw_images(1), 0.5))
    small = F.interpolate(pixels, 8, mode="bilinear", antialias=True)
    assert_equal_with_gradients(tower(tower.embed_images(pixels, 0.5)), vit(small), [pixels])
    assert_close(tower(tower.embed_images(pixels)), vit(pixels))


@pytest.mark.parametrize("blocks", [(0,), (1,), (0, 1, 2)])
@pytest.mark.parametrize("pools_prompts", [False, True])
def test_prompt_tokens_are_unrotated_like_class_tokens(name, blocks, pools_prompts):
    tower, vit = load_pair(name)
    prompts = {index: torch.randn(2, 3, WIDTH, requires_grad=True) for index in blocks}
    tokens, rope = vit._pos_embed(vit.patch_embed(draw_images(2)))
    tokens = vit.norm_pre(tokens)
    image_token_count = tokens.shape[1]
    for index, block in enumerate(vit.blocks):
        if index in prompts:
            tokens = torch.cat([prompts[index], tokens[:, -image_token_count:]], dim=1)
        block.attn.num_prefix_tokens += tokens.shape[1] - image_token_count
        tokens = block(tokens, rope=rope)
    tokens = vit.norm(tokens)
    pooled = vit.fc_norm(tokens[:, :3].mean(dim=1))
    expected = pooled if pools_prompts else vit.forward_head(tokens[:, 3:])

    insertions = {index: Tokens(prompt) for index, prompt in prompts.items()}
    actual = tower(tower.embed_images(draw_images(2)), insertions, pools_prompts)
    assert_equal_with_gradients(actual, expected, list(prompts.values()))


def test_prefixes_join_the_rotated_keys_and_the_values(name):
    tower, vit = load_pair(name)
    halves = torch.randn(3, 2, 2, 5, WIDTH, requires_grad=True)
    remaining, attend = list(halves), F.scaled_dot_product_attention

    def attend_with_prefix(queries, keys, values, **options):
        if remaining:  # an attention pool's call follows those of the blocks
            prefix = remaining.pop(0).unflatten(-1, (4, -1)).transpose(2, 3)
            keys, values = torch.cat([prefix, torch.stack([keys, values])], dim=3)
        return attend(queries, keys, values, **options)

    with patch.object(F, "scaled_dot_product_attention", attend_with_prefix):
        expected = vit(draw_images(2))
    insertions = {index: Prefix(*pair) for index, pair in enumerate(halves)}
    actual = tower(tower.embed_images(draw_images(2)), insertions)
    assert_equal_with_gradients(actual, expected, [halves])


def get_site_weight(block, site):
    """Return a view of the weight of timm's `block` that `site` adapts."""
    attention, mlp = block.attn, block.mlp
    if site in ("query", "key", "value"):
        if attention.qkv is None:
            return getattr(attention, f"{site[0]}_proj").weight
        return attention.qkv.weight.chunk(3)["qkv".index(site[0])]
    hidden = mlp.fc1_g if hasattr(mlp, "fc1_g") else mlp.fc1
    layers = {"attention_output": attention.proj, "mlp_hidden": hidden, "mlp_output": mlp.fc2}
    return layers[site].weight


@torch.no_grad()
def test_adapters_and_merged_updates_equal_changed_timm_weights(name):
    tower, vit = load_pair(name)
    adapters, updates = {}, {}
    for index, block in enumerate(vit.blocks):
        matrices = []
        for site in ("query", "key", "value", "attention_output", "mlp_hidden", "mlp_output"):
            matrices.append(
                (site, 0.1 * torch.randn(tower.blocks[0].get_site_widths()[site][::-1]))
            )
            get_site_weight(block, site).add_(matrices[-1][1])
        adapters[index] = [Adapter(site, lambda x, m=m: x @ m.T) for site, m in matrices]
        updates[index] = WeightUpdate(matrices.copy)
    for insertions in (adapters, updates):
        actual = tower(tower.embed_images(draw_images(2)), insertions)
        assert_close(actual, vit(draw_images(2)), rtol=1e-4, atol=1e-4)


def test_compiled_blocks_match_timm(tmp_path, set_compile_backend):
    graphs = []
    set_compile_backend(lambda graph, inputs: graphs.append(graph) or graph)
    tower, vit = load_pair(save_timm_variant(tmp_path, "dinov3 swiglu"))
    tower.compiled_batch_sizes.add(2)
    assert_close(tower(tower.embed_images(draw_images(2))), vit(draw_images(2)))
    assert len(graphs) == 1
