"""The evaluation of each test image from many views."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from avalanche.core import SupervisedPlugin
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_pil_image

from cl_prompts import recipes
from cl_prompts.data.loading.prefetch import prefetch_batches
from cl_prompts.reporting.calibration_meter import CalibrationMeter
from cl_prompts.scenarios.dataset import get_dataset_source
from cl_prompts.settings import ViewSettings
from cl_prompts.tta import TptPredictor, ViewsPredictor, ZeroPredictor
from cl_prompts.utils.devices import copy_to_device


class MeterPair(NamedTuple):
    """The scores of one test task with and without the test-time method."""

    tuned: CalibrationMeter
    untuned: CalibrationMeter


class TestTimePlugin(SupervisedPlugin):
    """Replaces a `PromptStrategy`'s test logits. `settings` are `ViewSettings`, as in `views=32`.

    Attributes:
        tallies: The latest evaluation's scores, by test task.
        is_resuming: The next evaluation skips the images that `tallies` has.
    """

    predictor: type[ViewsPredictor]
    stateless = True

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = recipes.validate_settings(ViewSettings, settings)
        self.tallies: dict[int, MeterPair] = {}
        self.is_resuming = self._is_evaluating = False

    def state_dict(self) -> dict[str, Any]:
        """Return the scores so far, and whether an evaluation is in progress."""
        sums = [[meter.sums.tolist() for meter in pair] for pair in self.tallies.values()]
        return {"sums": sums, "is_evaluating": self._is_evaluating}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a `state` from `state_dict`."""
        pairs = (MeterPair(*map(CalibrationMeter, sums)) for sums in state["sums"])
        self.tallies, self.is_resuming = dict(enumerate(pairs)), state["is_evaluating"]

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self.predictor.validate_compatibility(strategy.model)
        # The stored scores are of the first images, which are not any rank's shard.
        can_resume = self.is_resuming and strategy.distributed.world_size == 1
        self._resumed = self.tallies if can_resume else {}
        self.tallies, self.is_resuming, self._is_evaluating = dict(self._resumed), False, True

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.model.task_classes:  # Avalanche may evaluate before any training
            task = strategy.experience.current_experience
            empty = MeterPair(CalibrationMeter(), CalibrationMeter())
            self._meters = self.tallies[task] = self._resumed.get(task, empty)
            strategy.dataloader = _ViewsLoader(self, strategy, skipped=self._meters.tuned)

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.model.task_classes:
            predictor = strategy.dataloader.predictor
            views = copy_to_device(strategy.dataloader.random_views, strategy.device)
            self._meters.untuned.add(strategy.mb_output / predictor.temperature, strategy.mb_y)
            strategy.mb_output = predictor.compute_logits(strategy.mb_x, views, strategy.mb_encoded)
            self._meters.tuned.add(strategy.mb_output, strategy.mb_y)

    def after_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.model.task_classes:
            strategy.distributed.all_reduce_sum([meter.sums for meter in self._meters])

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._is_evaluating = False


class TPT(TestTimePlugin):
    """Test-time prompt tuning. No image changes the model."""

    predictor = TptPredictor


class Zero(TestTimePlugin):
    """A vote among the most confident views."""

    predictor = ZeroPredictor


TEST_TIME_PLUGINS: dict[str, type[TestTimePlugin]] = {"tpt": TPT, "zero": Zero}


def find_test_time_plugin(strategy: Any) -> TestTimePlugin | None:
    """Return the test-time plugin of `strategy`, if it has one."""
    return next((each for each in strategy.plugins if isinstance(each, TestTimePlugin)), None)


class _ViewsLoader:
    """Yields ordinary batches after the images in `skipped`, and holds each batch's views."""

    random_views: Tensor

    def __init__(self, plugin: TestTimePlugin, strategy: Any, skipped: CalibrationMeter) -> None:
        self.plugin, self.strategy = plugin, strategy
        self.skipped_counts = skipped.correct_count, skipped.images  # read by `AccuracyMatrix`
        self.indices = range(skipped.images, len(strategy.adapted_dataset))

    @cached_property
    def predictor(self) -> ViewsPredictor:
        """Built on first use, after other plugins have set the active classes."""
        model, micro_batch = self.strategy.model, self.strategy.settings.micro_batch
        return self.plugin.predictor(model, self.plugin.settings, micro_batch)

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.predictor.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        dataset = _ViewsDataset(self.strategy.adapted_dataset, self.predictor.view_transform)
        options = {"batch_size": self.predictor.batch_size, "sampler": self.indices}
        for *batch, views in prefetch_batches(self.strategy.build_torch_loader(dataset, **options)):
            self.random_views = views
            yield batch


class _ViewsDataset(Dataset[Any]):
    """Appends views of the whole file to each item, or of the item's image if that is unknown."""

    def __init__(self, dataset: Any, view_transform: Callable[[Image], Tensor]) -> None:
        self.dataset, self.view_transform = dataset, view_transform

    def __getitem__(self, index: int) -> Any:
        item, source = self.dataset[index], get_dataset_source(self.dataset)
        image = to_pil_image(item[0]) if source is None else source.read_sample(index)
        return *item, self.view_transform(image)
