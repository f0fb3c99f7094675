"""Deferred fits, ridge's leave-out logits, the low-rank aligned head, and fits on the device."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from cl_prompts.heads import Calibration, LinearHead, class_rows, ridge
from cl_prompts.heads.aligned import LowRankAlignedHead
from cl_prompts.heads.drift import Drift
from cl_prompts.registry import find_head
from cl_prompts.settings import HeadSettings
from cl_prompts.utils import devices
from tests import simulated_accelerator
from tests.heads.test_qda import draw_classes

NAMES = ["lda", "qda", "ridge", "aligned", "fecam"]
WIDTH = 8


def build_head(name, class_count=3, device="cpu", **settings):
    linear = LinearHead(WIDTH, "zeros").to(device)
    settings = HeadSettings(head=name, ridge_features=20, alignment_epochs=1, **settings)
    head = find_head(name).build(linear, settings, linear).to(device)
    for each in (linear, head):
        each.add_classes(range(class_count))
    return head


@pytest.mark.parametrize("name", NAMES)
def test_small_updates_share_one_fit(name, monkeypatch):
    features, labels = draw_classes([30, 30, 30], WIDTH)
    head, fits = build_head(name), []
    fit = head.fit
    monkeypatch.setattr(head, "fit", lambda: fits.append(fit()))
    for indices in torch.arange(90).split(7):
        head.update(features[indices], labels[indices])
    assert not fits
    with torch.inference_mode():
        logits = head(features)
    head(features)
    assert len(fits) == 1
    assert (logits.argmax(dim=1) == labels).float().mean() > 0.6
    if name != "aligned":  # which numbers its tasks by update
        (expected := build_head(name)).update(features, labels)
        assert_close(logits, expected(features), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_state_dict_includes_the_deferred_fit(name):
    features, labels = draw_classes([30, 30, 30], WIDTH)
    head, restored = build_head(name), build_head(name)
    head.update(features[::2], labels[::2])
    head.update(features[1::2], labels[1::2])
    restored.update(features[:5], labels[:5])
    restored.load_state_dict(head.state_dict())
    assert_close(restored(features), head(features))


def test_ridge_holdout_logits_equal_a_fit_without_those_images(monkeypatch):
    monkeypatch.setattr(ridge, "PENALTIES", torch.tensor([0.1]).double())
    features, labels = draw_classes([30, 30, 30], WIDTH)
    head, mask = build_head("ridge"), torch.arange(90) % 30 >= 24
    logits = head.update_with_holdout(features, labels, mask)
    hidden, targets = (features @ head.projection).relu().double(), F.one_hot(labels).double()
    reference = Ridge(0.1 * float(hidden.square().sum()) / 20, fit_intercept=False)
    for actual, rows in ((logits, ~mask), (head(features[mask]), slice(None))):
        expected = reference.fit(hidden[rows], targets[rows]).predict(hidden[mask])
        assert_close(actual, torch.tensor(expected).float(), atol=1e-4, rtol=0)


def test_low_rank_head_keeps_the_leading_axes_and_the_variances(monkeypatch):
    monkeypatch.setattr(class_rows, "_MAX_BATCH_ELEMENTS", 400)
    features, labels = draw_classes([5, 40, 12], WIDTH)
    head = build_head("aligned", alignment_rank=3)
    head.update(features, labels)
    samples = head._build_sampler(torch.arange(3))(torch.randn(3, 20_000, WIDTH + 3))
    for label in range(3):
        covariance = np.cov(features[labels == label].T)
        values, vectors = (each[..., -3:] for each in np.linalg.eigh(covariance))
        expected = vectors * values @ vectors.T
        np.fill_diagonal(expected, covariance.diagonal())
        assert np.cov(samples[label].T) == pytest.approx(expected, abs=0.05 * expected.max())


def test_low_rank_head_of_full_rank_follows_drift_and_merges_exactly():
    features, labels = draw_classes([20, 30, 25], WIDTH)
    head, moved = build_head("aligned"), features + features.roll(1, 1) / 2
    assert isinstance(head, LowRankAlignedHead)
    head.update(features, labels)
    head.correct_drift(features, moved)
    head.merge_classes(2, 0)
    mapped = Drift.fit(features.double(), moved.double()).map_points(features)
    scatters = [44 * mapped[labels != 1].T.cov(), 29 * mapped[labels == 1].T.cov()]
    assert_close(head.axes[0].T @ head.axes[0], scatters[0], atol=1e-2, rtol=1e-4)
    assert_close(head.pool_scatters(), sum(scatters), atol=1e-2, rtol=1e-4)


def fit_two_tasks(name, class_count, device, **settings):
    torch.manual_seed(0)
    features, labels = draw_classes([10] * class_count, WIDTH)
    head, features = build_head(name, class_count, device, **settings), features.to(device)
    head.update(features[:20], labels[:20])
    head.correct_drift(features, 1.1 * features)
    head.update(features[20:], labels[20:])
    logits = head(features)
    Calibration().to(device).update(logits, labels)
    return logits.cpu(), head.build_known_scorer()(features, logits).cpu()


def count_reads_with_float64(cases):
    """Fit on a simulated accelerator that, like CUDA, has float64."""
    tensor_class = simulated_accelerator.SimulatedTensor

    def wrap_values(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        options = {"dtype": values.dtype, "device": torch.device("simulated", 0)}
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, **options)
        tensor.host_values = values
        return tensor

    simulated_accelerator.register_backend()
    tensor_class.__new__ = wrap_values
    devices.choose_float64_device = ridge.choose_float64_device = lambda device: device
    for name, settings in cases:
        read_counts = []
        for class_count in (4, 16):
            tensor_class.host_read_count = 0
            results = fit_two_tasks(name, class_count, "simulated", **settings)
            read_counts.append(tensor_class.host_read_count)
        assert_close(results, fit_two_tasks(name, 16, "cpu", **settings), atol=1e-3, rtol=1e-3)
        assert read_counts[1] < read_counts[0] + 12, (name, read_counts)


def test_device_with_float64_fits_with_no_read_for_each_class():
    cases = [(name, {}) for name in ("ncm", "lda", "qda", "ridge", "aligned")]
    cases += [("aligned", {"alignment_rank": 0}), ("ridge", {"ridge_search": "current-task"})]
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(count_reads_with_float64, cases).result()
