"""k-means, and the routers that infer a task from the query."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch.testing import assert_close

from cl_prompts.methods.s_prompts import CentroidRouter
from cl_prompts.prompts.clustering import cluster_features
from cl_prompts.prompts.selector import ClassifierRouter


def test_clusters_are_a_fixed_point_of_k_means_and_about_as_tight_as_scikit_learns():
    groups = [torch.randn(count, 5) + 3 for count in (200, 60)]
    for points, means, variances, counts in zip(groups, *cluster_features(groups, 4), strict=True):
        nearest = torch.cdist(points, means).argmin(dim=1)
        members = [points[nearest == index] for index in range(4)]
        assert counts.tolist() == [len(rows) for rows in members]
        assert_close(means, torch.stack([rows.mean(dim=0) for rows in members]))
        assert_close(variances, torch.stack([rows.var(dim=0, correction=0) for rows in members]))
        assert counts @ variances.sum(dim=1) < 1.2 * KMeans(4, random_state=0).fit(points).inertia_


def test_groups_with_few_distinct_points_leave_clusters_empty():
    points = torch.randn(2, 5)
    clusters = cluster_features([points, points[:1].repeat(6, 1)], 4)
    assert clusters.counts.sort().values.tolist() == [[0, 0, 1, 1], [0, 0, 0, 6]]
    assert not clusters.means[clusters.counts == 0].any()


def test_merging_earlier_clusters_keeps_the_moments():
    points = torch.randn(50, 5) + 2
    earlier = cluster_features([points[:30]], 3)
    (means,), (variances,), (counts,) = cluster_features([points[30:]], 3, earlier)
    assert_close(counts @ means / 50, points.mean(dim=0))
    assert_close(counts @ (variances + means.square()) / 50, points.square().mean(dim=0))


@pytest.mark.parametrize("labels_by_task", [[[0, 1], [2, 3], [4, 5]], [[0, 1]] * 3], ids=str)
@pytest.mark.parametrize("is_classifier", [False, True])
def test_router_infers_the_task_of_new_classes_and_of_new_domains(labels_by_task, is_classifier):
    centres = 12 * F.one_hot(torch.arange(6), 16).view(3, 2, 16)
    router = (
        ClassifierRouter(16, momentum=0, epoch_count=5) if is_classifier else CentroidRouter(16, 5)
    )
    for task_centres, labels in zip(centres, labels_by_task, strict=True):
        router.grow(1)
        if is_classifier:
            router.add_classes(labels)
        queries = task_centres.repeat(30, 1) + torch.randn(60, 16)
        router.fit(queries, torch.tensor(labels).repeat(30))
    queries = centres.flatten(0, 1) + torch.randn(6, 16)
    assert router.eval()(queries)[:, 0].equal(F.one_hot(torch.arange(6) // 2).float())
    assert router.train()(queries).tolist() == [[[0, 0, 1]]]
