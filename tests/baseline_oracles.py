"""Reference implementations of the adapter and task-selection methods, and of their heads."""

from functools import partial

import torch
import torch.nn.functional as F

from cl_prompts.backbones import Adapter, Tokens
from cl_prompts.heads import UNKNOWN_LOGIT
from cl_prompts.laws import compute_reference_features
from tests.oracles import apply_head, rows, split_into_prefix

ROUTER = "prompts.pools.0.router."


def compute_cosines(features, vectors):
    return F.cosine_similarity(features[:, None], vectors[None], dim=2)


def apply_nearest_mean(state, features):
    return compute_cosines(features, state["statistics.means"])


def compute_fecam_logits(features, means, covariances):
    columns = []
    for mean, covariance in zip(means, covariances, strict=True):
        shrunk = covariance + covariance.diag().mean() * torch.eye(len(mean))
        correlation = shrunk / torch.outer(shrunk.diag(), shrunk.diag()).sqrt()
        deviations = features / features.norm(dim=1, keepdim=True) - mean
        columns.append(-(deviations @ correlation.inverse() @ deviations.T).diag())
    return torch.stack(columns, dim=1)


def apply_fecam(state, features):
    covariances = state["statistics.scatters"] / (state["statistics.counts"] - 1)[:, None, None]
    return compute_fecam_logits(features, state["statistics.means"], covariances)


def apply_ridge(state, features):
    return (features @ state["statistics.projection"]).relu() @ state["statistics.weight"].T


def apply_subspaces(state, features_by_adapter):
    columns = []
    for means, is_trained in zip(
        state["statistics.means"], state["statistics.is_trained"], strict=True
    ):
        score, adapter_count = 0, len(means)
        for adapter, features in enumerate(features_by_adapter):
            weight = 1 if is_trained[adapter] else 0.1 / (adapter_count - 1)
            score = score + weight * F.cosine_similarity(features, means[adapter][None])
        columns.append(score)
    return torch.stack(columns, dim=1)


def apply_centroids(state, features):
    return features @ state["statistics.weight"].T + state["statistics.bias"]


def apply_task_linear(state, features, tasks):
    logits = []
    for feature, task in zip(features, tasks, strict=True):
        own = state["statistics.weight"][:, task] @ feature + state["statistics.bias"][:, task]
        has_row = state["statistics.has_row"][:, task]
        logits.append(torch.where(has_row, own, min(0, own[has_row].min()) - 1))
    return torch.stack(logits)


BY_HEAD = {
    "ncm": apply_nearest_mean,
    "fecam": apply_fecam,
    "ridge": apply_ridge,
    "subspaces": apply_subspaces,
    "centroids": apply_centroids,
    "task-linear": apply_task_linear,
}


def classify(state, settings, is_training, *head_inputs):
    """Return the logits of the current mode's head. Training reads only the features."""
    if not is_training and settings.head != "linear":
        return BY_HEAD[settings.head](state, *head_inputs)
    if "linear.scale" in state:
        logits = state["linear.scale"] * compute_cosines(head_inputs[0], state["linear.weight"])
    else:
        logits = apply_head(state, head_inputs[0])
    return logits.masked_fill(~state["linear.known"], UNKNOWN_LOGIT)


def run_frozen(vit, state, settings, images, is_training):
    return classify(state, settings, is_training, vit(images)), 0


def run_adapters(vit, state, settings, images, is_training):
    def adapt_tokens(block, group, tokens):
        down, down_bias, up = (
            state[f"prompts.pools.{block}.{name}.groups.{group}"]
            for name in ("router.keys", "router.biases", "components")
        )
        return settings.adapter_scale * ((tokens @ down.T + down_bias.T).relu() @ up[:-1] + up[-1])

    def encode(group):
        blocks = range(len(vit.blocks))
        adapters = {block: Adapter("mlp", partial(adapt_tokens, block, group)) for block in blocks}
        return compute_reference_features(vit, images, adapters)

    group_count = len(rows(state, 0, "router.keys")) // settings.adapter_width
    if settings.head == "subspaces" and not is_training:
        return apply_subspaces(state, [encode(group) for group in range(group_count)]), 0
    newest = 0 if settings.method == "ranpac" else group_count - 1
    return classify(state, settings, is_training, encode(newest)), 0


def run_s_prompts(vit, state, settings, images, is_training):
    prompts = rows(state, 0, "components").view(-1, settings.prompt_length, vit.embed_dim)
    tasks = [len(prompts) - 1] * len(images)
    if not is_training:
        indices = state[f"{ROUTER}has_centroid"].nonzero()
        distances = torch.cdist(
            F.normalize(vit(images)), state[f"{ROUTER}centroids"][*indices.T], p=1
        )
        tasks = indices[distances.argmin(dim=1), 0]
    features = compute_reference_features(vit, images, {0: Tokens(prompts[tasks])})
    return classify(state, settings, is_training, features, tasks), 0


def run_hide_prompt(vit, state, settings, images, is_training):
    def apply_layer(name, inputs):
        return F.pad(inputs, (0, 1), value=1) @ state[f"{ROUTER}{name}_layer"].T

    blocks, momentum = settings.prompt_blocks, settings.prompt_momentum
    prompts = rows(state, 0, "components").view(
        -1, len(blocks), settings.prompt_length, vit.embed_dim
    )
    if not is_training:
        hidden = apply_layer("output", F.gelu(apply_layer("hidden", vit(images))))
        prompts = prompts[state[f"{ROUTER}tasks"][apply_layer("class", hidden).argmax(dim=1)]]
    elif len(prompts) > 1:
        prompts = (1 - momentum) * prompts[-1:] + momentum * prompts[:-1].mean(dim=0)
    prefixes = {block: split_into_prefix(prompts[:, index]) for index, block in enumerate(blocks)}
    features = compute_reference_features(vit, images, prefixes)
    stacked = torch.cat([state["prompts.centroids"][state["prompts.has_centroid"]], features])
    loss = F.cross_entropy(stacked @ stacked.T / 0.8, torch.arange(len(stacked)))
    return classify(state, settings, is_training, features), settings.contrastive_weight * loss


BY_METHOD = {
    "frozen": run_frozen,
    "ranpac": run_adapters,
    "ease": run_adapters,
    "s-prompts": run_s_prompts,
    "hide-prompt": run_hide_prompt,
}
