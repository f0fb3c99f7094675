import pytest
import torch
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from cl_prompts.heads import AlignedHead, LdaHead, LinearHead, NearestMeanHead, RidgeHead
from cl_prompts.heads.drift import Drift
from tests.heads.test_heads import draw_clusters


def shift_features(features):
    generator = torch.Generator().manual_seed(0)
    return features + features @ torch.randn(6, 6, generator=generator) / 3 + 4


@pytest.mark.parametrize("counts", [[9, 9], [2, 2]], ids=["primal", "dual"])
def test_drift_matches_scikit_learn_ridge_regression_of_the_change(counts):
    before = draw_clusters(counts)[0].double()
    after = before + before.sin()
    reference = Ridge(alpha=2 * float(before.var(dim=0, correction=0).sum()))
    points = torch.randn(5, 6).double()
    change = torch.tensor(reference.fit(before, after - before).predict(points))
    assert_close(Drift.fit(before, after).map_points(points), points + change)


def test_single_image_gives_a_translation():
    before, after, points = torch.randn(3, 1, 6).double()
    assert_close(Drift.fit(before, after).map_points(points), points + after - before)


@pytest.mark.parametrize("kind", ["ncm", "lda", "aligned"])
def test_corrected_statistics_match_those_of_mapped_features(kind):
    def fit_head(features):
        (linear := LinearHead(6)).add_classes([0, 1, 2])
        head = {"ncm": NearestMeanHead(6), "lda": LdaHead(6), "aligned": AlignedHead(linear)}[kind]
        head.update(features, labels)
        return head

    (old, labels), (new, _) = draw_clusters([20, 0, 20]), draw_clusters([30])
    head = fit_head(old)
    head.correct_drift(new, shift_features(new))
    expected = fit_head(Drift.fit(new.double(), shift_features(new).double()).map_points(old))
    for name in {"means", "scatter", "scatters"} & dict(head.named_buffers()).keys():
        assert_close(getattr(head, name), getattr(expected, name), rtol=1e-4, atol=1e-3)


def test_corrected_ridge_sums_match_those_of_mapped_projections():
    (old, labels), (new, _), head = draw_clusters([20, 20]), draw_clusters([30]), RidgeHead(6, 16)
    head.update(old, labels)
    head.correct_drift(new, shift_features(new))
    hidden = [(f @ head.projection).relu().double() for f in (new, shift_features(new), old)]
    mapped = Drift.fit(*hidden[:2]).map_points(hidden[2]).float()
    assert_close(head.gram, mapped.T @ mapped, rtol=1e-4, atol=1e-2)
    assert_close(head.sums, mapped.view(2, 20, 16).sum(dim=1), rtol=1e-4, atol=1e-3)
