"""The object that `cl_prompts.load` returns."""

from pathlib import Path
from typing import Any

import torch

from cl_prompts.api import editing, evaluation
from cl_prompts.api.description import describe_model
from cl_prompts.api.export import export_model
from cl_prompts.api.predictor import Predictor
from cl_prompts.data.bit_depth import infer_pixel_max
from cl_prompts.data.update import UpdateData, read_update
from cl_prompts.heads.class_words import validate_descriptive_names
from cl_prompts.model import PromptedClassifier
from cl_prompts.settings import Settings
from cl_prompts.storage import model_files
from cl_prompts.storage.history import HistoryEntry, append_entry
from cl_prompts.utils.errors import UserError
from cl_prompts.utils.io import StrPath


class Classifier(Predictor):
    """A `Predictor` that can also be updated, evaluated, exported and saved.

    An update changes only this object, until `save`. If it fails or is interrupted, the model is
    unchanged.
    """

    def learn(
        self, images: StrPath, *, label: str | None = None, **settings: Any
    ) -> dict[str, Any]:
        """Learn the directory or table `images` as `cl_prompts.learn` does; return the report."""
        resolved = self.resolve_update_settings(settings)
        root = Path(images).expanduser()
        return self.learn_update(
            read_update(root, label, self.class_names, self.learned_images), resolved
        )

    def resolve_update_settings(self, overrides: dict[str, Any]) -> Settings:
        """Return the settings of an update: the stored ones, with `overrides`."""
        from cl_prompts.runner import update  # prediction needs no Avalanche

        if self.metadata.settings is None:
            raise UserError(
                "This model does not hold its training settings. To update it, "
                "move it back into its run's directory, beside config.json."
            )
        names = {"method": self.method, "head": self.head, "backbone": self.metadata.backbone.name}
        return update.resolve_update_settings(self.metadata.settings | names, overrides)

    def learn_update(self, data: UpdateData, settings: Settings) -> dict[str, Any]:
        """Learn `data`, which was read for this model, with `settings`, and return the report."""
        from cl_prompts.runner import update

        if settings.reads_class_names:
            validate_descriptive_names(data.class_names, self.class_names)
        pixel_max = infer_pixel_max(data.largest_value, settings.pixel_max)
        report: dict[str, Any] = {
            "images": len(data.train),
            "repeated_images": data.repeated_count,
            "new_classes": data.class_names[len(self.class_names) :],
            "classes": len(data.class_names),
        }
        if data.train:
            settings = settings.model_copy(update={"pixel_max": pixel_max})
            model, learned, scores = update.update_model(self.model, data, settings)
            stored_range = {"pixel_max": self._stored_settings.get("pixel_max") or pixel_max}
            self.metadata = self._replace_settings(stored_range).metadata
            names = [model.class_names[label] for label in model.task_classes[-1]]
            entry = HistoryEntry(
                action="learn", classes=names, images=len(learned), adapted=scores["adapted"]
            )
            added = {(sample.digest, sample.label) for sample in learned}
            self._commit_update(model, self.learned_images | added, entry)
            report |= scores
        if data.test:
            labels = torch.tensor([sample.label for sample in data.test])
            sources = [sample.source for sample in data.test]
            logits = self._replace_settings({"pixel_max": pixel_max}).logits(sources)
            report |= update.summarize_predictions("test", logits.argmax(dim=1) == labels, labels)
        return report

    def rename(self, old_name: str, new_name: str, *, merge: bool = False) -> None:
        """Rename the class `old_name`. If the class `new_name` exists, `merge` must be true."""
        self._commit_update(*editing.rename_class(self, old_name, new_name, merge))

    def remove(self, name: str) -> None:
        """Remove the class `name`. Its images can then be learned again, under any name."""
        self._commit_update(*editing.remove_class(self, name))

    def calibrate(
        self, images: StrPath, *, label: str | None = None, batch_size: int | None = None
    ) -> dict[str, Any]:
        """Set the temperature and the known threshold from the labelled `images` alone.

        Returns:
            The count of `images` used, the `temperature` and the `known_threshold`.
        """
        model = editing.copy_model(self)
        model.calibration, count = evaluation.fit_calibration(self, images, label, batch_size)
        self._commit_update(
            model, self.learned_images, HistoryEntry(action="calibrate", images=count)
        )
        temperature = model.calibration.temperature
        return {
            "images": count,
            "temperature": temperature,
            "known_threshold": self.known_threshold,
        }

    def evaluate(
        self,
        images: StrPath,
        *,
        label: str | None = None,
        out: StrPath | None = None,
        batch_size: int | None = None,
    ) -> dict[str, Any]:
        """Score the directory or table `images` as `clprompts evaluate` does; return the report.

        `label` is the one class of all the images, and `out` is where to write the page.
        """
        return evaluation.evaluate_directory(self, images, label, out, batch_size)

    def describe(self) -> dict[str, Any]:
        """Return what `cl_prompts.describe` does, except for the facts about a directory."""
        return describe_model(self.metadata, self.model.get_learned_state(), self.learned_images)

    def export(
        self,
        out: StrPath,
        format: str | None = None,
        *,
        int8: bool = False,
        linear_head: bool = False,
    ) -> Path:
        """Write the model to the new path `out`, to run without this package; return the path.

        Args:
            format: "onnx", "pt2" or "timm". By default the suffix of `out`.
            int8: For ONNX, quantize the backbone's linear layers.
            linear_head: Replace a `qda` head by `lda`, as timm requires. Some labels change.
        """
        return export_model(self, Path(out).expanduser(), format, int8, linear_head)

    def save(self, folder: StrPath) -> None:
        """Write to the new directory `folder`, or over a model that this was loaded or saved as."""
        directory = Path(folder).expanduser()
        with model_files.lock_directory(directory):
            exists = model_files.has_model(directory)
            if exists and model_files.read_model(directory).revision not in self.revisions:
                raise UserError(
                    f"{directory} holds another model, or one that has changed since it was loaded."
                    " Nothing was written. Save to a new directory, or load it and learn again."
                )
            contents = self.metadata, self.model, self.learned_images
            self.revisions.add(model_files.replace_model(directory, *contents))

    def _commit_update(
        self, model: PromptedClassifier, images: model_files.LearnedImages, entry: HistoryEntry
    ) -> None:
        history = append_entry(self.metadata.list_history(), entry)
        self.metadata = self.metadata.replace_classes(model).model_copy(update={"history": history})
        self.model, self.learned_images = model, images
        self._fp32_model = self._known_scorer = None
