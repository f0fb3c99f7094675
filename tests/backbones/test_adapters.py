"""Adapters against timm and open_clip models with the low-rank products merged into the weights."""

import copy
from functools import partial
from typing import NamedTuple, get_args

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

from cl_prompts.backbones import (
    Adapter,
    Prefix,
    TokenOffset,
    Tokens,
    get_slot_id,
    load_backbone,
    text_tower,
)
from cl_prompts.backbones.clip_loading import load_library_clip
from cl_prompts.backbones.kernels import onednn
from cl_prompts.backbones.kernels.int8 import enable_int8
from cl_prompts.laws import compute_reference_features
from cl_prompts.settings.types import LayerSite
from tests import clip_oracles
from tests.builders import WIDTH, draw_images, save_backbone

pytestmark = pytest.mark.xdist_group("adapters")

SITES = get_args(LayerSite)
QKV_SITES = "query", "key", "value"
BLOCKS = range(3)
BATCH_SIZE = 3
# Paths in a block: of the weights, and of the MLP's norm and last layer.
TIMM_PATHS = dict.fromkeys([*QKV_SITES, "qkv"], "attn.qkv.weight") | {
    "attention_output": "attn.proj.weight",
    "mlp_hidden": "mlp.fc1.weight",
    "mlp_output": "mlp.fc2.weight",
    "mlp": ("norm2", "mlp.fc2"),
}
CLIP_PATHS = dict.fromkeys([*QKV_SITES, "qkv"], "attn.in_proj_weight") | {
    "attention_output": "attn.out_proj.weight",
    "mlp_hidden": "mlp.c_fc.weight",
    "mlp_output": "mlp.c_proj.weight",
    "mlp": ("ln_2", "mlp.c_proj"),
}


class LowRankUpdate(NamedTuple):
    block: int
    site: str
    down: Tensor  # [rank, input width]
    up: Tensor  # [output width, rank]


def draw_updates(blocks, sites, width=WIDTH):
    updates = []
    for block in blocks:
        for site in sites:
            input_width = 4 * width if site == "mlp_output" else width
            output_width = {"mlp_hidden": 4, "qkv": 3}.get(site, 1) * width
            factors = torch.randn(2, input_width) / input_width**0.5, torch.randn(output_width, 2)
            updates.append(LowRankUpdate(block, site, *((f / 2).requires_grad_() for f in factors)))
    return updates


def list_factors(updates):
    return [factor for update in updates for factor in (update.down, update.up)]


def apply_factors(down, up, inputs):
    return inputs @ down.T @ up.T


def build_insertions(updates, prompts=None):
    insertions = {block: list(each) for block, each in (prompts or {}).items()}
    for block, site, down, up in updates:
        insertions.setdefault(block, []).append(Adapter(site, partial(apply_factors, down, up)))
    return insertions


def add_parallel_branch(norm, last_layer, weight):
    """Add `weight` times the input of `norm` to the output of `last_layer`."""
    inputs = []
    norm.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    last_layer.register_forward_hook(lambda _, __, output: output + inputs.pop() @ weight.T)


def merge_updates(blocks, paths, updates):
    """Add `updates` to the weights of `blocks`, differentiably. The site "mlp" has no weight."""
    for index, site, down, up in updates:
        block, product = blocks[index], up @ down
        if site == "mlp":
            add_parallel_branch(*map(block.get_submodule, paths[site]), product)
            continue
        if site in QKV_SITES:
            offset = QKV_SITES.index(site) * len(product)
            product = F.pad(product, (0, 0, offset, 2 * len(product) - offset))
        path, _, name = paths[site].rpartition(".")
        layer = block.get_submodule(path)
        weight = getattr(layer, name) + product
        delattr(layer, name)
        setattr(layer, name, weight)


def build_merged_vit(vit, updates):
    vit = copy.deepcopy(vit)
    merge_updates(vit.blocks, TIMM_PATHS, updates)
    return vit


def assert_same_outputs_and_gradients(actual, expected, inputs, tolerance=1e-4):
    """Compare by relative error, which also fails if an expected gradient is zero."""
    direction = torch.randn_like(expected)
    results = [(each, *torch.autograd.grad(each, inputs, direction)) for each in (actual, expected)]
    errors = [((a - e).norm() / e.norm()).item() for a, e in zip(*results, strict=True)]
    assert all(error < tolerance for error in errors), errors


def assert_matches_timm(tower, vit, updates, tolerance=1e-4):
    images = draw_images(BATCH_SIZE)
    actual = tower(tower.embed_images(images), build_insertions(updates))
    expected = build_merged_vit(vit, updates)(images)
    assert_same_outputs_and_gradients(actual, expected, list_factors(updates), tolerance)


def load_models(directory, **arguments):
    name = save_backbone(directory, depth=len(BLOCKS), **arguments)
    vit = timm.create_model(name, pretrained=True, num_classes=0).eval().requires_grad_(False)
    return load_backbone(name, device="cpu", precision="fp32"), vit


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return load_models(tmp_path_factory.mktemp("vit"), qk_norm=True)


@pytest.fixture(scope="module")
def clip_models(clip):
    tower = load_backbone(clip, device="cpu", precision="fp32")
    return tower, load_library_clip(clip).requires_grad_(False)


@pytest.fixture
def packed_tower(models, monkeypatch):
    """A tower whose layers use oneDNN, although they are small."""
    if not onednn._has_kernels(torch.float32):
        pytest.skip("needs x86")
    monkeypatch.setattr(onednn, "_MIN_PRODUCT_COUNT", 0)
    return copy.deepcopy(models[0])


def list_packed_weights(tower):
    layers = [module for module in tower.blocks[1].modules() if module in onednn._PACKED_WEIGHTS]
    assert len(layers) == 4
    return [onednn._PACKED_WEIGHTS[layer] for layer in layers]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("site", SITES)
def test_adapter_matches_merged_weights(site, block, models):
    assert_matches_timm(*models, draw_updates([block], [site]))


def test_adapters_at_the_same_site_are_summed(models):
    assert_matches_timm(*models, draw_updates(BLOCKS, 2 * SITES))


def test_adapters_match_with_average_pooling_and_inner_norms(tmp_path):
    models = load_models(tmp_path, global_pool="avg", scale_attn_norm=True, scale_mlp_norm=True)
    assert_matches_timm(*models, draw_updates(BLOCKS, SITES))


def test_layer_scale_applies_to_adapters_inside_the_residual_branch(tmp_path):
    assert_matches_timm(*load_models(tmp_path, init_values=0.1), draw_updates(BLOCKS, SITES[:-1]))


def test_last_block_adapts_only_the_class_token_except_for_keys_and_values(models):
    tower, token_counts = models[0], {}

    def record_token_count(site, inputs):
        token_counts[site] = inputs.shape[1]
        return torch.zeros(())

    adapters = [Adapter(site, partial(record_token_count, site)) for site in SITES]
    tower(tower.embed_images(draw_images(2)), {BLOCKS[-1]: adapters})
    assert token_counts == dict.fromkeys(SITES, 1) | {"key": 17, "value": 17, "qkv": 17}


@pytest.mark.parametrize("site", SITES)
def test_first_block_adapter_leaves_the_shared_projection_valid(site, models):
    (tower, vit), images, updates = models, draw_images(2), draw_updates([0], [site])
    embedded = tower.embed_images(images)
    assert_close(tower(embedded), vit(images))
    actual = tower(embedded, build_insertions(updates))
    assert_close(actual, build_merged_vit(vit, updates)(images), atol=1e-4, rtol=0)
    assert_close(tower(embedded), vit(images))


@pytest.mark.parametrize("pool_prompt_tokens", [False, True])
@pytest.mark.parametrize("token_blocks", [(0,), (1,), (2,), (0, 1), (0, 1, 2)], ids=str)
def test_adapters_combine_with_tokens_prefixes_and_offsets(
    token_blocks, pool_prompt_tokens, models
):
    (tower, vit), images, updates = models, draw_images(BATCH_SIZE), draw_updates(BLOCKS, SITES)
    prompts = {}
    for block in BLOCKS:
        kinds = [Prefix, Prefix] + [Tokens, Tokens] * (block in token_blocks)
        prompts[block] = [
            kind(*(torch.randn(batch_size, 2, WIDTH, requires_grad=True) for _ in kind._fields))
            for kind, batch_size in zip(kinds, [1, BATCH_SIZE] * 2, strict=False)
        ]
    prompts[1].append(TokenOffset(torch.randn(1, 17, WIDTH, requires_grad=True)))
    inputs = [tensor for each in prompts.values() for prompt in each for tensor in prompt]

    insertions = build_insertions(updates, prompts)
    actual = tower(tower.embed_images(images), insertions, pool_prompt_tokens)
    merged = build_merged_vit(vit, updates)
    expected = compute_reference_features(merged, images, prompts, pool_prompt_tokens)
    assert_same_outputs_and_gradients(actual, expected, inputs + list_factors(updates))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("site", SITES)
def test_adapter_matches_with_packed_weights(site, block, packed_tower, models):
    vit, images, updates = models[1], draw_images(2), draw_updates([block], [site])
    assert_matches_timm(packed_tower, vit, updates)
    with torch.no_grad():  # which fuses GELU into the product, unless an adapter precedes it
        actual = packed_tower(packed_tower.embed_images(images), build_insertions(updates))
    assert_close(actual, build_merged_vit(vit, updates)(images), atol=1e-4, rtol=0)
    assert all(weight._layouts for weight in list_packed_weights(packed_tower))


@pytest.mark.parametrize("site", SITES)
def test_adapters_match_approximately_in_int8(site, packed_tower, models):
    with enable_int8(True):
        assert_matches_timm(packed_tower, models[1], draw_updates(BLOCKS, [site]), tolerance=0.35)
    assert all(weight.quantized._layouts for weight in list_packed_weights(packed_tower))
    assert not any(weight._layouts for weight in list_packed_weights(packed_tower))


def test_adapters_match_when_compiled_and_new_factors_reuse_the_graph(models, set_compile_backend):
    graphs, tower = [], copy.deepcopy(models[0])
    set_compile_backend(lambda graph, inputs: graphs.append(graph) or graph)
    tower.compiled_batch_sizes = {BATCH_SIZE}
    for _ in range(2):
        assert_matches_timm(tower, models[1], draw_updates(BLOCKS, SITES))
    assert len(graphs) == 1


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("site", SITES)
def test_clip_image_adapter_matches_open_clip(site, block, clip_models):
    tower, model = clip_models[0], copy.deepcopy(clip_models[1])
    images, updates = draw_images(2), draw_updates([block], [site])
    merge_updates(model.visual.transformer.resblocks, CLIP_PATHS, updates)
    actual = tower.project_features(tower(tower.embed_images(images), build_insertions(updates)))
    expected = model.encode_image(images, normalize=True)
    assert_same_outputs_and_gradients(actual, expected, list_factors(updates))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("site", SITES)
def test_clip_text_adapter_matches_open_clip(site, block, clip_models):
    text, model = clip_models[0].text, copy.deepcopy(clip_models[1])
    texts, updates = ["a dog", "a dog sled", "tench"], draw_updates([block], [site], text.width)
    merge_updates(model.transformer.resblocks, CLIP_PATHS, updates)
    packs = text.pack_sentences([text.tokenize(each) for each in texts])
    actual = text(packs, adapters=build_insertions(updates))[0]
    expected = model.encode_text(text.tokenizer(texts, 32), normalize=True)
    assert_same_outputs_and_gradients(actual, expected, list_factors(updates))


def test_clip_image_adapters_combine_with_prompt_tokens(clip_models):
    tower, model = clip_models[0], copy.deepcopy(clip_models[1])
    images, updates = draw_images(2), draw_updates(BLOCKS, SITES)
    tokens = torch.randn(2, 3, WIDTH, requires_grad=True)
    merge_updates(model.visual.transformer.resblocks, CLIP_PATHS, updates)
    insertions = build_insertions(updates, {b: [Tokens(tokens[b, None])] for b in range(2)})
    actual = tower.project_features(tower(tower.embed_images(images), insertions))
    expected = clip_oracles.encode_images(model, images, tokens)
    assert_same_outputs_and_gradients(actual, expected, [tokens, *list_factors(updates)])


@pytest.mark.parametrize("max_stored_rows", [0, 1000], ids=["recomputed", "stored"])
def test_clip_text_adapters_combine_with_prompt_tokens(max_stored_rows, clip_models, monkeypatch):
    monkeypatch.setattr(text_tower, "_ROWS_PER_PACK", 4)
    monkeypatch.setattr(text_tower, "_MAX_STORED_ROWS", max_stored_rows)
    text, model = clip_models[0].text, copy.deepcopy(clip_models[1])
    names, updates = ["dog", "dog sled", "tench"], draw_updates(BLOCKS, SITES, text.width)
    tokens = torch.randn(2, 1, text.width, requires_grad=True)
    merge_updates(model.transformer.resblocks, CLIP_PATHS, updates)
    packs = text.pack_sentences([[get_slot_id(0), *text.tokenize(name)] for name in names])
    actual = text(packs, tokens[None], build_insertions(updates))[0]
    expected = clip_oracles.encode_texts(model, [f"X {name}" for name in names], tokens)
    assert_same_outputs_and_gradients(actual, expected, [tokens, *list_factors(updates)])
