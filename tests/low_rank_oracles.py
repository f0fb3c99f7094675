"""Reference implementations of the published low-rank methods, from their equations."""

import copy
from functools import partial

import torch
import torch.nn.functional as F

from cl_prompts.backbones import Adapter
from cl_prompts.laws import compute_reference_features
from tests.oracles import apply_head


def list_groups(state, block, site_index, site):
    """Return (A, B) of each task for a block's first or second site, as LoRA's matrices."""
    name = f"{block}_{site}_{2 * block + 1}" if site_index else str(block)
    keys, components = (
        [state[key] for key in state if key.startswith(f"prompts.pools.{name}.{part}.groups.")]
        for part in ("router.keys", "components")
    )
    return [(down, up.T) for down, up in zip(keys, components, strict=True)]


def compute_features(vit, images, sites, compute_update):
    """Return the features with the matrix `compute_update(block, site)` added at each site."""
    insertions = {
        block: [Adapter(s, partial(F.linear, weight=compute_update(block, s))) for s in sites]
        for block in range(len(vit.blocks))
    }
    return compute_reference_features(vit, images, insertions)


def run_inflora(vit, state, settings, images, is_training):
    sites = ["key", "value"]

    def compute_update(block, site):
        return sum(up @ down for down, up in list_groups(state, block, sites.index(site), site))

    return apply_head(state, compute_features(vit, images, sites, compute_update)), 0.0


def run_sd_lora(vit, state, settings, images, is_training):
    sites, magnitudes = ["query", "value"], state["prompts.magnitudes"]

    def compute_update(block, site):
        *earlier, (current_down, current_up) = list_groups(state, block, sites.index(site), site)
        update = magnitudes[-1] * current_up @ current_down
        for magnitude, (down, up) in zip(magnitudes[:-1], earlier, strict=True):
            update = update + magnitude * up @ down / (up.norm() * down.norm())
        return update

    return apply_head(state, compute_features(vit, images, sites, compute_update)), 0.0


def run_e2_lora(vit, state, settings, images, is_training):
    """The earlier classes are those before the last two, as in the laws' later tasks."""
    vit, sites = copy.deepcopy(vit), ["qkv", "mlp_hidden"]
    vit.norm.weight.fill_(1)
    vit.norm.bias.zero_()
    is_first_task = "prompts.pools.0_qkv.basis" not in state

    def compute_update(block, site, is_teacher=False):
        pool = f"prompts.pools.{block}_{site}."
        up = state[pool + ("components.groups.0" if is_first_task else "basis")].T
        is_active = state[pool + "router.is_active"]
        earlier = up[:, ~is_active] @ state[pool + "router.earlier_keys"][~is_active]
        current = up[:, is_active] @ state[pool + "router.keys.groups.0"][is_active]
        return earlier if is_teacher else earlier + current

    features = compute_features(vit, images, sites, compute_update)
    if is_first_task or not is_training:
        return apply_head(state, features), 0.0
    with torch.no_grad():
        teacher = compute_features(vit, images, sites, partial(compute_update, is_teacher=True))
    old_head = {key: state[key][:-2].detach() for key in ("linear.weight", "linear.bias")}
    p, q = ((apply_head(old_head, each) / 2).softmax(dim=1) for each in (teacher, features))
    divergence = (p * (p.log() - q.log())).sum() / len(images)
    return apply_head(state, features), settings.distillation_weight * 4 * divergence


BY_METHOD = {"inflora": run_inflora, "sd-lora": run_sd_lora, "e2-lora": run_e2_lora}
