import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch.testing import assert_close

import cl_prompts
from cl_prompts import laws
from cl_prompts.backbones.loading import load_library_model
from cl_prompts.laws import persistence
from cl_prompts.prompts import Factors
from cl_prompts.prompts.sensitivity import Moment, measure_moments
from tests.builders import WIDTH, build_small_strategy, draw_images, save_backbone


def draw_moment(width, rank):
    return Moment(torch.randn(rank, width), torch.rand(width))


def stack_images(experience):
    return torch.stack([image for image, *_ in experience.dataset.eval()])


def compute_reference_moments(backbone, images):
    """Return the moments of the last block's values and the first MLP's output, image by image."""
    vit, generator = load_library_model(backbone).eval(), torch.Generator().manual_seed(0)
    layers = {(5, "value"): vit.blocks[5].attn.qkv, (0, "mlp_output"): vit.blocks[0].mlp.fc2}
    recorded, moments = {}, dict.fromkeys(layers, 0)
    for module in layers.values():
        module.register_forward_hook(lambda m, x, y: recorded.update({m: (x[0], y)}))
    for image in images:
        feature = vit(image[None])[0]
        score = feature @ torch.randn(WIDTH, generator=generator) / feature.norm()
        for layer, module in layers.items():
            inputs, outputs = recorded[module]
            gradients = torch.autograd.grad(score, outputs, retain_graph=True)[0][0, :, -WIDTH:]
            for x, gradient in zip(inputs[0].detach(), gradients, strict=True):
                moments[layer] += gradient.square().mean() * torch.outer(x, x) / len(images)
    return moments


@pytest.mark.parametrize("batch_size", [5, 64])
def test_moments_equal_those_of_timms_model(batch_size, backbone, stream):
    strategy = build_small_strategy("coda-lora", backbone, epochs=1, lr=1e-30, normalize=False)
    strategy.eval_mb_size = batch_size
    strategy.train(experience := stream.train_stream[1])
    expected = compute_reference_moments(backbone, stack_images(experience))
    actual = measure_moments(strategy.task_features, dict.fromkeys(expected, WIDTH), 64)
    for layer, moment in expected.items():
        assert_close(actual[layer], moment, rtol=0, atol=1e-4 * moment.max().item())


def test_stored_moments_sum_over_images_and_the_prior_counts_as_earlier_images(backbone, stream):
    settings = {"lr": 1e-30, "normalize": False, "moment_rank": 999, "prior_images": 7}
    penalties = []

    class PenaltyRecorder(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            prompts = copy.deepcopy(strategy.model.prompts)
            (pool,) = [p for *layer, p in prompts.list_layers() if layer == [0, "mlp_output"]]
            keys, components = pool.router.keys.groups[-1], pool.components.groups[-1]
            components.data.normal_()
            penalties.append((prompts.loss(torch.empty(0)), components.T @ keys))

    strategy = build_small_strategy(
        "coda-lora", backbone, [PenaltyRecorder()], epochs=1, ortho_weight=3, **settings
    )
    experiences = [stream.train_stream[1], stream.train_stream[0]]  # of 2 and 3 classes
    strategy.train(experiences)
    tasks = list(map(stack_images, experiences))
    first, second = (compute_reference_moments(backbone, x)[0, "mlp_output"] for x in tasks)
    expected = len(tasks[0]) * first + len(tasks[1]) * second
    stored = strategy.model.prompts.moments["mlp_output"].get_moment(0).to_dense()
    assert_close(stored, expected, rtol=0, atol=1e-3 * expected.max().item())
    penalty, update = penalties[1]
    moment = 3 * (len(tasks[0]) * first + 7 * second) / (len(tasks[1]) * (3 - 1))
    assert_close(penalty, (update @ moment @ update.T).trace(), rtol=1e-3, atol=0)


def test_truncation_keeps_the_leading_axes_and_the_diagonal():
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(20, 20)).Q
    values = torch.cat([torch.tensor([900.0, 500.0, 300.0]), torch.rand(17)])
    matrix = basis * values @ basis.T
    moment = Moment.truncate(matrix, 3)
    leading = basis[:, :3] * values[:3] @ basis[:, :3].T
    assert_close(moment.axes.T @ moment.axes, leading, rtol=0, atol=1e-2)
    assert_close(moment.to_dense().diagonal(), matrix.diagonal())


@pytest.mark.parametrize("output_width", [3, 12])
def test_rank_reduction_equals_the_whitened_svd(output_width):
    torch.manual_seed(0)
    moment, update = draw_moment(10, 2), Factors(torch.randn(8, 10), torch.randn(8, output_width))
    root = torch.linalg.cholesky(moment.to_dense())
    left, values, right = torch.linalg.svd(update.components.T @ update.keys @ root, False)
    expected = left[:, :4] * values[:4] @ right[:4] @ root.inverse()
    reduced = moment.reduce_rank(update, 4)
    assert len(reduced.keys) == len(reduced.components) == 4
    assert_close(reduced.components.T @ reduced.keys, expected, rtol=0, atol=1e-4)


def test_penalty_limits_the_movement_of_earlier_features(backbone, stream):
    images, movements = stack_images(stream.train_stream[0]), []
    for weight in (0, 1000):
        strategy = build_small_strategy("coda-lora", backbone, epochs=8, ortho_weight=weight)
        features = []
        for experience in stream.train_stream[:2]:
            strategy.train(experience)
            features.append(F.normalize(strategy.model.eval().encode(images)[0]))
        movements.append((features[1] - features[0]).square().sum())
    assert 0 < movements[1] < movements[0] / 4


def test_a_full_pool_keeps_its_size_and_its_features(backbone, stream):
    """With two groups of the tower's width, one group can hold any update exactly."""
    features = []

    class FeatureRecorder(SupervisedPlugin):
        def before_training_epoch(self, strategy, **kwargs):
            features.append(strategy.model.encode(draw_images(3))[0])

    settings = {"rank": WIDTH, "max_groups": 2, "epochs": 1, "lr": 0.02}
    strategy = build_small_strategy("coda-lora", backbone, [FeatureRecorder()], **settings)
    strategy.train(stream.train_stream[:2])
    model = strategy.model
    expected, count = model.encode(draw_images(3))[0], len(list(model.prompts.parameters()))
    strategy.train(stream.train_stream[2])
    assert len(list(model.prompts.parameters())) == count
    assert_close(features[2], expected, rtol=0, atol=1e-4)
    for earlier in (features[1], model.encode(draw_images(3))[0]):
        assert (earlier - expected).abs().max() > 1e-2


def test_every_task_adapts_unless_it_has_one_class(backbone):
    strategy = build_small_strategy("coda-lora", backbone)
    assert [strategy.allows_adaptation(count, 2, 1000) for count in (1, 2)] == [False, True]


@pytest.mark.parametrize("kind", ["clip", "gated", "pooled"])
def test_learn_adapts_other_kinds_of_backbone(kind, clip, image_directory):
    options = {
        "gated": {"architecture": "vit_giant_patch14_dinov2"},
        "pooled": {"global_pool": "avg"},
    }
    name = clip if kind == "clip" else save_backbone(Path("vit"), **options[kind])
    assert cl_prompts.learn("model", image_directory / "train", backbone=name)["adapted"]
    classifier, files = cl_prompts.load("model"), sorted(image_directory.glob("test/*/0.png"))
    assert classifier.predict(files) == [file.parent.name for file in files]
    assert all(pool.components().any() for pool in classifier.model.prompts.list_pools())


def test_a_task_of_two_classes_takes_one_step_an_epoch(backbone, stream):
    strategy, step_counts = build_small_strategy("coda-lora", backbone, batch_size=4), []
    for experience in stream.train_stream[:2]:  # 24 images of 3 classes, and 16 of 2
        strategy.train(experience)
        step_counts.append(strategy.clock.train_exp_iterations)
    assert step_counts == [2 * 6, 2 * 1]


def test_a_compressed_model_resumes_and_loads(backbone):
    checks = persistence.resuming_changes_nothing, persistence.saved_model_predicts_the_same
    laws.check("coda-lora", *checks, backbone=backbone, head="lda", epochs=1, rank=2, max_groups=2)
