"""The fits of the heads of FeCAM, RanPAC, EASE and HiDe-Prompt, against their equations."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from cl_prompts.heads import (
    CentroidHead,
    CosineHead,
    LinearHead,
    MahalanobisHead,
    RidgeHead,
    SubspaceHead,
    ridge,
)
from cl_prompts.laws.isolation import assert_identical
from tests.baseline_oracles import compute_fecam_logits
from tests.heads.test_heads import draw_clusters


def test_fecam_matches_its_equations_under_any_batching():
    features, labels = draw_clusters([12, 4, 1, 9])
    head = MahalanobisHead(6)
    for indices in torch.randperm(26).split(9):
        head.update(features[indices], labels[indices])
    groups = [F.normalize(features[labels == label]) for label in range(4)]
    pooled = sum((len(rows) - 1) * rows.T.cov() for rows in groups if len(rows) > 1) / 22
    covariances = [rows.T.cov() if len(rows) > 1 else pooled for rows in groups]
    expected = compute_fecam_logits(features, [rows.mean(dim=0) for rows in groups], covariances)
    assert_close(head(features), expected, atol=1e-4, rtol=1e-4)


def test_fecam_with_one_image_a_class_is_the_nearest_mean():
    features, labels = draw_clusters([1, 1, 1])
    head = MahalanobisHead(6)
    head.update(features, labels)
    assert_close(head(features), -torch.cdist(*[F.normalize(features)] * 2).square())


def test_fecam_follows_drift():
    features, labels = draw_clusters([200, 200])
    drifted, head, expected = features.roll(1, dims=1), MahalanobisHead(6), MahalanobisHead(6)
    head.update(features, labels)
    expected.update(drifted, labels)
    error = (head(drifted) - expected(drifted)).norm()
    head.correct_drift(features, drifted)
    assert (head(drifted) - expected(drifted)).norm() < 0.3 * error


@pytest.mark.parametrize("size", [20, 70], ids=["primal", "dual"])
@pytest.mark.parametrize("seed", range(3))
def test_ridge_selects_ranpacs_penalty_on_the_current_task(size, seed, monkeypatch):
    monkeypatch.setattr(ridge, "_BLOCK_SIZE", 16)
    torch.manual_seed(seed)
    features, labels = draw_clusters([20, 20, 25, 25])
    features += 3 * torch.randn_like(features)
    head = RidgeHead(6, size, "current-task")
    head.update(features[:40], labels[:40])
    head.prepare()
    head.update(features[40:], labels[40:])
    hidden, targets = (features @ head.projection).relu().double(), F.one_hot(labels).double()

    def predict_targets(penalty, rows):
        model = Ridge(penalty, fit_intercept=False).fit(hidden[rows], targets[rows])
        return torch.tensor(model.predict(hidden))

    holdout = list(range(44, 90, 5))
    fitted = [row for row in range(40, 90) if row not in holdout]
    floor = 1e-3 * float(hidden.square().sum()) / size
    best_penalty = min(
        (max(10.0**exponent, floor) for exponent in range(-8, 9)),
        key=lambda penalty: (predict_targets(penalty, fitted) - targets)[holdout].square().sum(),
    )
    expected = predict_targets(best_penalty, slice(None)).float()
    assert_close(head(features), expected, atol=1e-3, rtol=0)


def test_ridge_solves_a_system_that_is_not_positive_definite():
    gram, targets = torch.diag(torch.tensor([3.0, -3.0])), torch.ones(2, 1)
    assert_close(ridge._solve_ridge(gram, targets, 1.0), torch.tensor([[0.25], [-0.5]]))


def test_cosine_head_resets_its_scale_only_for_new_classes():
    head = CosineHead(6)
    head.add_classes([0, 1])
    rows = head.weight.detach().clone()
    head.scale.data.fill_(5)
    head.add_classes([1])
    assert head.scale == 5
    head.add_classes([2])
    assert head.scale == 1
    assert_identical(head.weight.detach()[:2], rows)


def test_subspace_head_estimates_missing_means_as_ease_does():
    features, labels = draw_clusters([5] * 6, width=3 * 4)
    head = SubspaceHead(4)
    for task in range(3):
        head.start_task(task + 1)
        is_current = labels // 2 == task
        head.update(features[is_current, : 4 * (task + 1)], labels[is_current])
    means = features.view(6, 5, 3, 4).mean(dim=1)
    for label in range(6):
        for adapter in range(3):
            own, expected = label // 2, means[label, adapter]
            if adapter > own:
                sources = means[2 * adapter :]
                cosines = F.cosine_similarity(means[label, own], sources[:, own])
                expected = cosines.softmax(dim=0) @ sources[:, adapter]
            assert_close(head.means[label, adapter], expected)
    assert head.is_trained.equal(F.one_hot(torch.arange(6) // 2).bool())


def test_subspace_head_merges_a_class_that_recurs():
    features, labels, head = torch.randn(8, 8), torch.zeros(8, dtype=torch.long), SubspaceHead(4)
    head.update(features[:3, :4], labels[:3])
    head.start_task(2)
    head.update(features[3:], labels[3:])
    expected = torch.stack([features[:, :4].mean(dim=0), features[3:, 4:].mean(dim=0)])
    assert_close(head.means[0], expected)


@pytest.mark.parametrize("image_count", [3, 40])
def test_centroid_head_removes_recency_bias_without_changing_the_linear_head(image_count):
    labels = torch.arange(4).repeat_interleave(image_count)
    features = 3 * F.one_hot(labels, 6) + 1 + 0.3 * torch.randn(len(labels), 6)
    linear = LinearHead(6, "zeros")
    linear.add_classes(range(4))
    linear.weight.data = 0.1 * torch.eye(4, 6)
    linear.weight.data[2:] += 0.1
    head, before = CentroidHead(linear), linear(features)
    head.update(features[labels < 2], labels[labels < 2])
    assert_close(head(features), before[:, :2])
    head.update(features[labels >= 2], labels[labels >= 2])
    assert (before.argmax(dim=1) == labels).float().mean() <= 0.5
    assert head(features).argmax(dim=1).equal(labels)
    assert_identical(linear(features), before)
