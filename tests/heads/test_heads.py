import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from cl_prompts.heads import (
    UNKNOWN_LOGIT,
    AlignedHead,
    LdaHead,
    LinearHead,
    NearestMeanHead,
    RidgeHead,
)
from cl_prompts.heads.ridge import PENALTIES
from cl_prompts.laws.isolation import assert_identical
from cl_prompts.settings import HeadSettings


def draw_clusters(counts, width=6):
    labels = torch.repeat_interleave(torch.tensor(counts))
    mixing, centres = torch.randn(width, width), 2 * torch.randn(len(counts), width)
    return torch.randn(len(labels), width) @ mixing + centres[labels], labels


def fit_lda_head(features, labels):
    head = LdaHead(features.shape[1])
    head.update(features, labels)
    return head


def test_lda_matches_scikit_learn():
    features, labels = draw_clusters([30, 30, 30])
    # scikit-learn divides the scatter by the image count, and LdaHead by the degrees of freedom.
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=6 / (6 + 87))
    reference.fit(features.double(), labels)
    expected = (reference.decision_function(features.double()) - np.log(1 / 3)) * 87 / 90
    assert_close(fit_lda_head(features, labels)(features), torch.tensor(expected).float())


@pytest.mark.parametrize("seed", range(3))
def test_lda_is_independent_of_order_and_batching(seed):
    torch.manual_seed(seed)
    features, labels = draw_clusters([1, 40, 7, 12])
    head = LdaHead(6)
    for indices in torch.randperm(60).split([2, 1, 30, 27]):
        head.update(features[indices], labels[indices])
    assert_close(head(features), fit_lda_head(features, labels)(features), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("counts", [[1, 1, 1], [1, 2, 1], [2, 2, 2]])
def test_lda_fits_fewer_images_than_dimensions(counts):
    features, labels = draw_clusters(counts, width=64)
    logits = fit_lda_head(features, labels)(features)
    assert logits.isfinite().all()
    assert logits.argmax(dim=1).equal(labels)


def test_lda_never_predicts_an_unlearned_class():
    features, labels = draw_clusters([5, 5])
    logits = fit_lda_head(features, labels * 3)(100 * torch.randn(50, 6))
    assert set(logits.argmax(dim=1).tolist()) == {0, 3}


def test_linear_head_keeps_known_rows_and_masks_unlearned_classes():
    head, features = LinearHead(6), torch.randn(4, 6)
    head.add_classes([1, 4])
    before = head(features)
    head.add_classes([0, 4, 6])
    after = head(features)
    assert_close(after[:, [1, 4]], before[:, [1, 4]])
    assert_identical(after[:, [2, 3, 5]], torch.full((4, 3), UNKNOWN_LOGIT))
    assert 0 < head.weight[[0, 6]].abs().min() <= head.weight.abs().max() <= 6**-0.5


@pytest.mark.parametrize(("init", "std"), [("torch", 1200**-0.5), ("zeros", 0), ("kaiming", 0.2)])
def test_new_rows_have_the_initializer_standard_deviation(init, std):
    head = LinearHead(400, init)
    head.add_classes(range(50))
    assert head.weight.std().item() == pytest.approx(std, rel=0.03)


def build_aligned_head(width, classes, **settings):
    linear = LinearHead(width)
    linear.add_classes(range(classes))
    head = AlignedHead(linear, HeadSettings(head="aligned", alignment_samples=256, **settings))
    head.add_classes(range(classes))
    return head, linear


def test_ncm_logits_are_cosines_with_class_means_under_any_batching():
    features, labels = draw_clusters([1, 9, 4])
    head = NearestMeanHead(6)
    for indices in torch.randperm(14).split(5):
        head.update(features[indices], labels[indices])
    means = torch.stack([features[labels == label].mean(dim=0) for label in range(3)])
    assert_close(head(features), torch.tensor(cosine_similarity(features, means)).float())


@pytest.mark.parametrize("seed", range(4))
def test_ridge_penalty_and_fit_match_scikit_learn(seed):
    torch.manual_seed(seed)
    features, labels = draw_clusters([20, 20, 25, 25])
    features += 3 * torch.randn_like(features)
    head = RidgeHead(6, 50)
    head.update(features[:40], labels[:40])
    head.prepare()
    head.update(features[40:], labels[40:])
    hidden, targets = (features @ head.projection).relu().double(), F.one_hot(labels).double()

    def predict_targets(factor, rows):
        penalty = float(factor * hidden[rows].square().sum() / 50)
        model = Ridge(penalty, fit_intercept=False).fit(hidden[rows], targets[rows])
        return torch.tensor(model.predict(hidden))

    holdout_mask = torch.zeros(90, dtype=torch.bool)
    holdout_mask[44::5] = True
    best_factor = min(
        PENALTIES,
        key=lambda f: (predict_targets(f, ~holdout_mask) - targets)[holdout_mask].square().sum(),
    )
    assert_close(
        head(features), predict_targets(best_factor, slice(None)).float(), atol=1e-3, rtol=0
    )


def test_aligned_head_stores_and_samples_each_class_covariance():
    features, labels = draw_clusters([40, 30])
    head, _ = build_aligned_head(6, 2)
    for indices in torch.randperm(70).split(35):
        head.update(features[indices], labels[indices])
    covariance = features[:40].T.cov()
    assert_close(head.scatters[0] / 39, covariance, atol=1e-4, rtol=1e-4)
    sample_covariance = head._build_sampler(torch.tensor([0]))(torch.randn(1, 1280, 6))[0].T.cov()
    assert (sample_covariance - covariance).norm() < 0.15 * covariance.norm()


def test_alignment_removes_recency_bias_without_changing_the_linear_head():
    labels = torch.arange(4).repeat_interleave(30)
    features = 3 * F.one_hot(labels, 6) + 1 + 0.5 * torch.randn(120, 6)
    head, linear = build_aligned_head(6, 4)
    linear.weight.data = 0.1 * torch.eye(4, 6)
    linear.weight.data[2:] += 0.1
    before = linear(features)
    head.update(features[:60], labels[:60])
    assert_close(head(features)[:, :2], before[:, :2])
    head.update(features[60:], labels[60:])
    assert (before.argmax(dim=1) == labels).float().mean() <= 0.5
    assert (head(features).argmax(dim=1) == labels).float().mean() > 0.95
    assert_identical(linear(features), before)
    assert head.tasks.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("temperature", "keeps"), [(0.05, False), (0, True)])
def test_alignment_settings_match_the_equations(temperature, keeps):
    features, labels = draw_clusters([20, 20, 20])
    options = {"alignment_epochs": 2, "alignment_variance": 0.5, "keep_alignment": keeps}
    head, linear = build_aligned_head(6, 3, alignment_temperature=temperature, **options)
    for label in range(2):
        head.update(features[labels == label], labels[labels == label])
    head.prepare()
    layer = torch.nn.Linear(6, 3)
    layer.load_state_dict({"weight": linear.weight, "bias": linear.bias})
    if keeps:
        layer.weight.data[:2], layer.bias.data[:2] = head.weight[:2], head.bias[:2]
    with torch.random.fork_rng():
        head.update(features[40:], labels[40:])
        head.prepare()

    gaussians = [
        MultivariateNormal(rows.mean(dim=0) * (0.9 + task / 30), rows.T.cov() + torch.eye(6) / 2)
        for task, rows in enumerate(features.split(20), start=1)
    ]
    optimizer = torch.optim.SGD(layer.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    for rate in (0.01, 0.005):
        optimizer.param_groups[0]["lr"] = rate
        samples = torch.cat([gaussian.sample((256,)) for gaussian in gaussians])
        for batch in torch.randperm(768).split(256):
            logits = layer(samples[batch])
            if temperature:  # each task has one class, so its norm is that logit's magnitude
                logits = logits / (temperature * logits.abs().mean(dim=1, keepdim=True))
            optimizer.zero_grad()
            F.cross_entropy(logits, batch // 256).backward()
            optimizer.step()
    assert_close(head(features), layer(features), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("name", ["ncm", "ridge", "aligned"])
def test_tiny_classes_with_noncontiguous_labels_give_finite_logits(name, scale):
    features, labels = draw_clusters([1, 1, 2], width=64)
    heads = {"ncm": NearestMeanHead(64), "ridge": RidgeHead(64, 200)}
    head = (heads | {"aligned": build_aligned_head(64, 5)[0]})[name]
    for label in range(3):
        head.update(scale * features[labels == label], 2 * labels[labels == label])
    logits = head(scale * features)
    assert logits.isfinite().all()
    assert logits.argmax(dim=1).equal(2 * labels)
