"""Class removal, merging and the known score, against heads that learned the intended labels."""

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from sklearn.metrics.pairwise import cosine_similarity
from torch.testing import assert_close

from cl_prompts.heads import (
    AlignedHead,
    Calibration,
    LdaHead,
    LinearHead,
    MahalanobisHead,
    NearestMeanHead,
    RidgeHead,
)
from cl_prompts.heads.calibration import compute_known_threshold
from cl_prompts.settings import HeadSettings

WIDTH = 6
LABELS = torch.arange(4).repeat_interleave(torch.tensor([9, 14, 20, 11]))
_GENERATOR = torch.Generator().manual_seed(0)
FEATURES = 3 * torch.randn(4, WIDTH, generator=_GENERATOR)[LABELS]
FEATURES += torch.randn(len(LABELS), WIDTH, generator=_GENERATOR) * torch.arange(1, 7) / 4
QUERIES = 3 * torch.randn(10, WIDTH, generator=_GENERATOR)
HEADS = {
    "lda": LdaHead,
    "ncm": NearestMeanHead,
    "fecam": MahalanobisHead,
    "ridge": lambda width: RidgeHead(width, 32),
}


def fit_head(name, labels=LABELS):
    head = HEADS[name](WIDTH)
    head.update(FEATURES[: len(labels)], labels)
    head.prepare()
    return head


@pytest.mark.parametrize("name", HEADS)
def test_merge_equals_learning_both_classes_as_one(name, monkeypatch):
    monkeypatch.setattr("cl_prompts.heads.ridge.PENALTIES", torch.ones(1).double())
    head, expected = fit_head(name), fit_head(name, torch.tensor([0, 2, 1, 2])[LABELS])
    head.merge_classes(1, 3)
    head.select_classes([0, 2, 3])
    assert_close(head.state_dict(), expected.state_dict(), atol=1e-3, rtol=1e-4)


def test_aligned_merge_pools_the_gaussians_and_classifies_both():
    (linear := LinearHead(WIDTH)).add_classes(range(4))
    head = AlignedHead(linear, HeadSettings(head="aligned", alignment_samples=256))
    head.update(FEATURES, LABELS)
    head.merge_classes(1, 3)
    head.select_classes([0, 2, 3])
    merged = FEATURES[LABELS % 2 == 1]
    assert_close(head.scatters[2], 24 * merged.T.cov(), atol=1e-3, rtol=1e-4)
    assert (head(merged).argmax(dim=1) == 2).float().mean() > 0.9


def test_lda_keeps_its_covariance_after_a_removal():
    head = fit_head("lda")
    head.select_classes([0, 1, 3])
    expected = sum(FEATURES[k == LABELS].T.cov() * ((k == LABELS).sum() - 1) for k in range(4))
    assert_close(head.scatter / (34 - 3), expected / (54 - 4))


def test_ridge_keeps_only_the_spread_of_a_removed_class():
    head = fit_head("ridge")
    head.select_classes([0, 1, 2])
    hidden = (FEATURES[LABELS == 3] @ head.projection).relu()
    expected = fit_head("ridge", LABELS[:43]).gram + 10 * hidden.T.cov()
    assert_close(head.gram, expected, atol=0.05, rtol=1e-4)


def test_known_score_is_the_cosine_after_whitening_by_the_total_covariance():
    classes = [FEATURES[k == LABELS].double().numpy() for k in range(4)]
    means = np.stack([rows.mean(axis=0) for rows in classes])
    within = sum(np.cov(rows.T) * (len(rows) - 1) for rows in classes) / 50
    within = (50 * within + np.trace(within) * np.eye(WIDTH)) / (50 + WIDTH)
    offsets = (means - means.mean(axis=0))[LABELS]
    whitening = np.linalg.inv(sqrtm(within + offsets.T @ offsets / len(LABELS)))
    points = [(rows - means.mean(axis=0)) @ whitening for rows in (QUERIES.numpy(), means)]
    head = fit_head("lda")
    scores = head.build_known_scorer()(QUERIES, head(QUERIES))
    assert scores.numpy() == pytest.approx(cosine_similarity(*points).max(axis=1), abs=1e-5)


@pytest.mark.parametrize("name", ["lda", "ncm", "fecam"])
@pytest.mark.parametrize("image_count", [1, 9])
def test_known_score_works_with_one_class(name, image_count):
    head = fit_head(name, LABELS[:image_count])
    own, opposite = head.build_known_scorer()(torch.stack([FEATURES[0], -FEATURES[0]]), None)
    assert own > 0.5 > opposite


@pytest.mark.parametrize("count", [19, 39, 200])
def test_threshold_keeps_95_percent_of_new_scores(count):
    # For uniform scores, the fraction of new ones that a threshold rejects is the threshold.
    thresholds = [compute_known_threshold(scores) for scores in torch.rand(2000, count)]
    assert np.mean(thresholds) == pytest.approx(0.05, abs=0.004)
    assert compute_known_threshold(torch.rand(18)) is None


def test_known_scores_accumulate_and_load_at_any_length():
    calibration, restored = Calibration(), Calibration()
    for scores in torch.arange(40.0).flip(0).split(20):
        calibration.add_known_scores(scores)
    restored.load_state_dict(calibration.state_dict())
    assert restored.known_threshold == 1
    restored.load_state_dict(Calibration().state_dict())
    assert restored.known_threshold is None
