"""What the published low-rank methods do between tasks, against plain implementations."""

import copy
import math

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch.testing import assert_close

from cl_prompts.laws.isolation import assert_identical
from cl_prompts.methods.inflora import InfLoraPrompts
from cl_prompts.prompts.basis_pool import BasisPool
from cl_prompts.utils.errors import UserError
from tests.builders import WIDTH, build_small_strategy, draw_images


def draw_tokens(count, width, decay):
    """Return tokens with a nonzero mean, whose spread falls by `decay` along random axes."""
    axes = torch.linalg.qr(torch.randn(width, width)).Q
    return (torch.randn(count, width) + 0.3) * decay ** torch.arange(width) @ axes


class FixedMoments:
    def __init__(self, moment):
        self.moment = moment

    def compute_moments(self, layers):
        return dict.fromkeys(layers, self.moment)


def extend_basis(basis, moment, threshold):
    """Append singular vectors one at a time, until `basis` holds `threshold` of the energy."""
    is_first, vectors = not basis.numel(), torch.linalg.svd(moment - basis @ basis.T @ moment).U
    for vector in vectors.T:
        if (basis.T @ moment).square().sum() >= threshold * moment.square().sum():
            break
        basis = torch.cat([basis, vector[:, None]], dim=1)
    return basis[:, : max(1, basis.shape[1] - 1)] if is_first else basis


@pytest.mark.parametrize(("token_count", "decay"), [(200, 0.9), (200, 0.1), (2, 0.9)])
def test_inflora_keys_and_basis_match_the_equations(token_count, decay, backbone):
    tower = build_small_strategy("frozen", backbone).model.tower
    prompts = InfLoraPrompts(tower, rank=3, energy_threshold=0.9, threshold_tasks=3)
    basis = torch.zeros(WIDTH, 0).double()
    for threshold in (0.9, 0.9 + 0.1 / 3, 0.9 + 0.2 / 3, 0.9 + 0.2 / 3):  # one task too many
        tokens = draw_tokens(token_count, WIDTH, decay)
        task = FixedMoments(tokens.T @ tokens / token_count)
        moment = task.moment.double()
        prompts.start_task()
        prompts.prepare_task(task)
        expected = torch.linalg.svd(moment - basis @ basis.T @ moment).U[:, : min(3, token_count)]
        for pool in prompts.list_pools():
            keys = pool.router.keys.groups[-1]
            assert not keys.requires_grad
            assert (keys.double() @ basis).abs().sum() < 1e-4
            cosines = math.sqrt(3) * (keys.double() @ expected).diagonal().abs()
            assert_close(cosines, torch.ones_like(cosines), atol=1e-4, rtol=0)
        prompts.finish_task(task)
        basis = extend_basis(basis, moment, threshold)
        assert_close(prompts.projectors[-1].double(), basis @ basis.T, atol=1e-5, rtol=0)


def test_inflora_takes_the_runs_task_count_and_validates_its_rank(backbone):
    assert build_small_strategy("inflora", backbone, tasks=7).model.prompts.threshold_tasks == 7
    with pytest.raises(UserError, match="rank=33 exceeds the backbone's width, 32"):
        build_small_strategy("inflora", backbone, rank=WIDTH + 1)


def multiply_factors(factors):
    return (factors.components.T @ factors.keys).detach()


@pytest.mark.parametrize("scale", [1, 0])
def test_sd_lora_normalizes_a_finished_group_and_resets_the_magnitudes(scale, backbone):
    prompts = build_small_strategy("sd-lora", backbone).model.prompts
    pool = prompts.list_pools()[3]
    prompts.start_task()
    down, up = pool.router.keys.groups[0].data, pool.components.groups[0].data.normal_().T
    up *= scale
    prompts.magnitudes.data.fill_(1.5)
    prompts.finish_task(None)
    assert_close(multiply_factors(prompts.get_factors(pool)), 1.5 * up @ down)
    prompts.start_task()
    assert_close(prompts.magnitudes.data, torch.tensor([0.8, 0.8]))
    expected = 0.8 * up @ down / (down.norm() * up.norm() if scale else 1)
    assert_close(multiply_factors(prompts.get_factors(pool)), expected)


def count_kept_axes(spectra, max_count):
    """Lower the threshold in steps until the tasks' leading axes number at most `max_count`."""
    for step in range(1, 100_000):
        counts = [int((s.cumsum(0) <= (1 - step * 1e-5) * s.sum()).sum()) + 1 for s in spectra]
        if sum(counts) <= max_count:
            return counts


@pytest.mark.parametrize(("input_width", "token_count"), [(16, 200), (6, 200), (16, 4)])
def test_basis_pool_matches_pca_and_pruning_of_the_outputs(input_width, token_count):
    width, pool = 24, BasisPool(input_width, 24)
    pool.grow(width)
    pool.components.groups[0].data.normal_()
    updates, axes, spectra, counts = [], [], [], []
    for task_count in (2, 3, 4):
        pool.router.keys.groups[0].data.normal_()
        tokens, update = draw_tokens(token_count, input_width, 0.7), pool.split_factors()[1]
        update = multiply_factors(update)
        earlier = multiply_factors(pool.split_factors()[0])
        kept_components = pool.get_components()[~pool.router.is_active]
        pool.rotate_active(tokens.double().T.cov())
        assert_close(pool(tokens)[:, 0, 0], tokens @ (earlier + update).T, atol=1e-4, rtol=0)
        assert_identical(pool.get_components()[~pool.router.is_active], kept_components)
        assert_close(pool.get_components() @ pool.get_components().T, torch.eye(width))

        outputs = (tokens @ update.T).double()
        _, singular_values, vectors = torch.linalg.svd(outputs - outputs.mean(dim=0))
        updates.append(update)
        axes.append(vectors.float())
        spectra.append(singular_values**2)
        max_count = width * (task_count - 1) // task_count
        counts = list(map(min, count_kept_axes(spectra, max_count), [*counts, width]))
        pool.freeze_components()
        pool.reallocate(max_count)
        expected = sum(u[:k].T @ u[:k] @ w for u, k, w in zip(axes, counts, updates, strict=True))
        assert (~pool.router.is_active).sum() == sum(counts)
        assert_close(multiply_factors(pool.split_factors()[0]), expected, atol=1e-4, rtol=0)
        assert not multiply_factors(pool.split_factors()[1]).any()


def test_basis_pool_survives_an_untrained_task_and_more_tasks_than_components():
    pool = BasisPool(4, 2)
    pool.grow(2)
    kept_counts = []
    for task_count in range(2, 7):
        pool.rotate_active(torch.eye(4).double())
        pool.freeze_components()
        pool.reallocate(2 * (task_count - 1) // task_count)
        pool.router.keys.groups[0].data.normal_()
        kept_counts.append(int((~pool.router.is_active).sum()))
    assert kept_counts == [0, 1, 2, 2, 2]
    assert pool(torch.ones(1, 4)).isfinite().all()


def test_e2_lora_ranks_components_on_all_tokens_and_keeps_its_function(backbone, stream):
    class ModelRecorder(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            self.model = copy.deepcopy(strategy.model)

    recorder = ModelRecorder()
    strategy = build_small_strategy("e2-lora", backbone, [recorder], lr=0.1)
    strategy.train(stream.train_stream[:2])
    model, images = strategy.model, strategy.task_features.sample_images(64)
    assert_close(model.encode(images)[0], recorder.model.encode(images)[0], atol=1e-4, rtol=0)

    pool, inputs = model.prompts.list_pools()[-1], []
    norm = model.tower.blocks[-1].feed_forward[0]
    model.tower.readout_token_count = model.tower.token_count
    with (
        model.prompts.expose_pools(),
        norm.register_forward_hook(lambda _, __, output: inputs.append(output.flatten(0, 1))),
    ):
        model.encode(images)
    is_active = pool.router.is_active
    variances = (inputs[0] @ pool.router.get_keys()[is_active].T).var(dim=0)
    expected = 1 - (variances.cumsum(0) - variances) / variances.sum()
    assert_close(pool.tail_fractions[is_active], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["aligned", "lda"])
def test_e2_lora_distils_through_the_aligned_or_else_the_linear_rows(head, backbone, stream):
    strategy = build_small_strategy("e2-lora", backbone, epochs=1, head=head)
    strategy.train(stream.train_stream[:2])
    model, images = strategy.model, draw_images(4)
    model.start_task([5, 6])
    model.prompts.prepare_task(None)
    teacher = model.encode(images)[0].detach()
    student, mask = teacher + torch.randn_like(teacher), torch.arange(7) >= 5
    actual = model.compute_image_loss([images, None], (student, None), None, mask)
    layer = model.head if head == "aligned" else model.training_head
    weight, bias = layer.weight[:5], layer.bias[:5]
    p, q = (((each @ weight.T + bias) / 2).softmax(dim=1) for each in (teacher, student))
    assert_close(actual, (p * (p / q).log()).sum() / 4, rtol=1e-3, atol=0)
    assert not torch.allclose(model.head.weight[:5], model.training_head.weight[:5], atol=1e-3)
