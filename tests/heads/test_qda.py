import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from scipy.stats import multivariate_normal
from torch.testing import assert_close

from cl_prompts.heads import LdaHead, QdaHead


def draw_classes(counts, width, seed=0):
    """Return features and labels of classes that each have their own covariance."""
    generator = torch.Generator().manual_seed(seed)
    parts = [
        torch.randn(count, width, generator=generator)
        @ (torch.eye(width) + torch.randn(width, width, generator=generator) / width**0.5)
        + torch.randn(width, generator=generator)
        for count in counts
    ]
    return torch.cat(parts), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


def fit_head(features, labels, head_class=QdaHead):
    head = head_class(features.shape[1])
    head.update(features, labels)
    head.prepare()
    return head


def test_logits_equal_scipys_gaussian_densities():
    counts, width = [1, 2, 10, 70], 24
    features, labels = draw_classes(counts, width)
    parts = [features[labels == label].double().numpy() for label in range(4)]
    scatters = [(x - x.mean(axis=0)).T @ (x - x.mean(axis=0)) for x in parts]
    degrees = sum(counts) - 4
    pooled, shrinkage = sum(scatters) / degrees, width / (width + degrees)
    shared = (1 - shrinkage) * pooled + shrinkage * pooled.trace() / width * np.eye(width)
    columns = []
    for part, scatter, axis_count in zip(parts, scatters, [0, 0, 3, 16], strict=True):
        values, vectors = (x[..., width - axis_count :] for x in eigh(scatter, shared))
        own = shared @ (vectors * values) @ vectors.T @ shared / (width + 4 * len(part))
        density = multivariate_normal(part.mean(axis=0), shared + own).logpdf(features)
        columns.append(density + np.linalg.solve(shared, pooled).trace() / (2 * len(part) + 2))
    expected = torch.tensor(np.stack(columns, axis=1)).float().log_softmax(dim=1)
    assert_close(
        fit_head(features, labels)(features).log_softmax(dim=1), expected, atol=1e-3, rtol=0
    )


def test_updates_and_merges_are_exact_while_the_axes_span_the_features():
    features, labels = draw_classes([40, 40, 50], 5)
    head = fit_head(features[::2], labels[::2])
    head.update(features[1::2], labels[1::2])
    assert_close(head(features), fit_head(features, labels)(features), atol=1e-3, rtol=1e-4)
    head.merge_classes(2, 0)
    head.select_classes([0, 1])
    assert_close(head(features), fit_head(features, labels % 2)(features), atol=1e-3, rtol=1e-4)


def test_drift_correction_follows_a_linear_map():
    features, labels = draw_classes([40, 40, 20_000], 5)
    moved, is_old = features @ (torch.eye(5) + torch.eye(5).roll(1, 0) / 2) + 1, labels < 2
    head = fit_head(features[is_old], labels[is_old])
    head.correct_drift(features[~is_old], moved[~is_old])
    expected = fit_head(moved[is_old], labels[is_old]).axes
    assert_close(head.axes.mT @ head.axes, expected.mT @ expected, atol=1, rtol=0.02)


def test_classes_of_one_image_are_predicted_more_often_than_by_lda():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(20).repeat(60)
    features = 0.6 * torch.randn(20, 64, generator=generator)[labels]
    features += torch.randn(len(labels), 64, generator=generator)
    indices = torch.arange(len(labels))
    is_learned = (indices < 20) | (indices < 600) & (labels < 10)
    heads = (
        fit_head(features[is_learned], labels[is_learned], each) for each in (LdaHead, QdaHead)
    )
    linear, quadratic = (
        (h(features[600:]).argmax(1) == labels[600:]).float().mean() for h in heads
    )
    assert quadratic > linear + 0.1


@pytest.mark.parametrize("counts", [[1, 1], [2, 2]])
def test_classes_of_under_three_images_store_no_axis(counts):
    features, labels = draw_classes(counts, 8)
    head = fit_head(features, labels)
    assert not head.axes.any()
    assert head(features).argmax(dim=1).equal(labels)
