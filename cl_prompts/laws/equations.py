"""Laws 1 and 2: the optimized implementation equals the reference implementation."""

from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch import Tensor
from torch.testing import assert_close

from cl_prompts.backbones import ClipTower
from cl_prompts.laws.fixture import InvariantFixture, evaluate_pixels
from cl_prompts.laws.reference import compute_reference_features
from cl_prompts.strategies import PromptStrategy


def tower_is_the_librarys(fixture: InvariantFixture) -> None:
    """With no prompt, the tower equals the library's forward pass."""
    tower, pixels = fixture.build_strategy().model.tower, fixture.pixels
    if not tower.is_trainable:
        tower = fixture.trained_strategy.model.tower
    features, library = tower(tower.embed_images(pixels)), fixture.load_library_model()
    if isinstance(tower, ClipTower):
        assert_close(tower.project_features(features), library.encode_image(pixels, normalize=True))
    else:
        assert_close(features, library(pixels))


def matches_the_equations(fixture: InvariantFixture) -> None:
    """Logits, loss and gradients equal the reference's at every step, with micro-batches."""
    settings = fixture.settings
    if settings.reads_class_names and fixture.oracle is None:
        raise AssertionError("A method on CLIP needs an oracle. Pass `oracle` to `check`.")
    head = settings.head if settings.reads_class_names else fixture.oracle_head
    checker = _StepChecker(fixture, head)
    strategy = fixture.build_strategy([checker], head=head, micro_batch=3, test_time=None)
    checker.share_tuned_weights(strategy)
    with patch.object(F, "dropout", lambda tensor, *args, **kwargs: tensor):
        for experience in fixture.benchmark.train_stream:
            strategy.train(experience)
            logits = evaluate_pixels(
                strategy, fixture.pixels
            )  # with cached queries after the first task
            strategy.model.eval()
            _assert_near(logits, checker.run_reference(strategy, fixture.pixels)[0], "Test logits")
    model = strategy.model
    is_trained = any(
        True for part in (model.tower, model.prompts, model.head) for _ in part.parameters()
    )
    if is_trained and not checker.step_count:
        raise AssertionError("The strategy took no training step.")


class _StepChecker(SupervisedPlugin):
    def __init__(self, fixture: InvariantFixture, head: str) -> None:
        super().__init__()
        self.fixture, self.library, self.step_count = fixture, fixture.load_library_model(), 0
        self.settings = fixture.settings.model_copy(update={"head": head})

    def share_tuned_weights(self, strategy: PromptStrategy) -> None:
        """Give the library's model a fine-tuned tower's parameters, matched by value."""
        for tuned in strategy.model.tower.parameters():
            for module in self.library.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    if weight.equal(tuned):
                        setattr(module, name, tuned)

    def run_reference(
        self, strategy: PromptStrategy, images: Tensor
    ) -> tuple[Tensor, Tensor | float]:
        model, fixture, library = strategy.model, self.fixture, self.library
        if fixture.oracle is not None:
            state = model.get_learned_state() | dict(model.named_parameters())
            return fixture.oracle(library, state, self.settings, images, model.training)
        query = compute_reference_features(library, images, {}).detach()
        insertions, pools_prompts = model.prompts(query), model.prompts.read_prompts
        features = compute_reference_features(library, images, insertions, pools_prompts)
        logits, loss = model.training_head(features), strategy.auxiliary_loss(query)
        if model.training:
            arguments = strategy.mbatch, (features, query), logits, strategy._class_mask
            loss = loss + model.compute_image_loss(*arguments)
        return logits, loss

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        model, labels = strategy.model, strategy.mb_y
        logits, auxiliary_loss = self.run_reference(strategy, strategy.mb_x)
        first_label = model.task_classes[-1][0] if self.fixture.settings.mask_old_classes else 0
        loss = F.cross_entropy(logits[:, first_label:], labels - first_label) + auxiliary_loss
        _assert_near(strategy.mb_output, logits, "Training logits")
        _assert_near(strategy.loss[0], loss, "The losses")
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
        for (name, parameter), expected in zip(trainable.items(), gradients, strict=True):
            actual = torch.zeros_like(expected) if parameter.grad is None else parameter.grad
            tolerance = 2e-4 * expected.abs().max().item()
            _assert_near(actual, expected, f"The gradients of {name}", rtol=0, atol=tolerance)
        self.step_count += 1


def _assert_near(actual: Tensor, expected: Tensor, subject: str, **tolerances: Any) -> None:
    assert_close(actual, expected, msg=lambda details: f"{subject} differ. {details}", **tolerances)
