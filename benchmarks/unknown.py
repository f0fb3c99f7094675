"""The detection of unknown objects: python -m benchmarks.unknown GROCERY CIFAR MODEL

GROCERY is Grocery Store's dataset/, and CIFAR has CIFAR-100's train/ and test/ class directories.
`learn` creates MODEL without a quarter of the groceries, unless it exists. The known images are
then compared with the withheld classes, and with CIFAR-100.
"""

import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

import cl_prompts
from benchmarks.grocery import link_images, list_split
from cl_prompts.cli.options import EXISTING_DIRECTORY, parse_assignment
from cl_prompts.data.layout.splits import find_splits
from cl_prompts.heads.calibration import compute_known_threshold


def compute_auroc(known_scores: Tensor, unknown_scores: Tensor) -> float:
    """Return the probability that one of `known_scores` exceeds one of `unknown_scores`."""
    is_known = [True] * len(known_scores) + [False] * len(unknown_scores)
    return roc_auc_score(is_known, torch.cat([known_scores, unknown_scores]))


def learn_classes(
    model: Path, grocery: Path, seed: int, update_count: int, settings: dict[str, Any]
) -> None:
    """Learn the three quarters of the classes that `seed` selects, in `update_count` parts."""
    train = list_split(grocery, "train")
    names = sorted({name for _, name in train})
    random.Random(seed).shuffle(names)
    for index in range(update_count):
        with TemporaryDirectory() as directory:
            update_names = names[len(names) // 4 :][index::update_count]
            cl_prompts.learn(model, link_images(train, update_names, Path(directory)), **settings)


@click.command(help=__doc__)
@click.argument("grocery", type=EXISTING_DIRECTORY)
@click.argument("cifar", type=EXISTING_DIRECTORY)
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--split", type=click.Choice(["val", "test"]), default="test")
@click.option("--seed", default=0, help="Selects the withheld classes.")
@click.option("--updates", "update_count", default=1, help="Calls of `learn`.")
@click.option("--cifar-shots", default=10, help="Images of each CIFAR-100 class.")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True)
def main(
    grocery: Path,
    cifar: Path,
    model: Path,
    split: str,
    seed: int,
    update_count: int,
    cifar_shots: int,
    assignments: tuple[str, ...],
) -> None:
    if not model.exists():
        learn_classes(model, grocery, seed, update_count, dict(map(parse_assignment, assignments)))
    classifier, images = cl_prompts.load(model), list_split(grocery, split)
    cifar_files = find_splits(cifar / ("test" if split == "test" else "train"))[0]
    paths = [path for path, _ in images]
    paths += [path for files in cifar_files.values() for path in files[:cifar_shots]]
    logits, known_scores = classifier.compute_outputs(paths)

    names = classifier.class_names
    known = [index for index, (_, name) in enumerate(images) if name in names]
    groups = known, sorted({*range(len(images))} - {*known}), [*range(len(images), len(paths))]
    correct_count = sum(names[logits[index].argmax()] == images[index][1] for index in known)
    click.echo(
        f"{len(names)} classes; accuracy {100 * correct_count / len(known):.1f}%; "
        "{} known, {} withheld and {} CIFAR-100 images\n".format(*map(len, groups))
    )
    click.echo("| Score | AUROC, withheld | AUROC, CIFAR-100 |\n|---|---|---|")
    for title, scores in {
        "`known_score`": known_scores,
        "Top logit": logits.amax(dim=1),
        "Top probability": classifier.calibrate_logits(logits.double()).amax(dim=1),
    }.items():
        cells = (f"{compute_auroc(scores[known], scores[group]):.3f}" for group in groups[1:])
        click.echo(f"| {title} | {' | '.join(cells)} |")

    thresholds = {"From `learn`": classifier.known_threshold}
    if split == "test":
        validation = [path for path, name in list_split(grocery, "val") if name in names]
        threshold = compute_known_threshold(classifier.known_scores(validation))
        thresholds["From `calibrate` on val"] = threshold
    click.echo("\n| Threshold | Value | Kept, known | Kept, withheld | Kept, CIFAR-100 |")
    click.echo("|---" * 5 + "|")
    for title, threshold in thresholds.items():
        if threshold is not None:
            cells = (f"{(known_scores[g] >= threshold).double().mean():.1%}" for g in groups)
            click.echo(f"| {title} | {threshold:.3f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
