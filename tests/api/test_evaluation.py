"""`evaluate`, `calibrate`, unknown objects and the output formats of `predict`."""

import base64
import csv
import io
import json
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import cl_prompts
from cl_prompts import UserError
from cl_prompts.reporting.evaluation import page
from tests.cli.test_commands import invoke_cli


@pytest.fixture
def labelled(model_directory, write_update):
    """Images of the model's classes, of which two red ones are labelled blue, and green ones."""
    root = write_update(red=7, blue=4, green=3)
    for index in range(2):
        (root / f"red/{index}.png").rename(root / f"blue/wrong-{index}.png")
    return root


def test_report_matches_scikit_learn(labelled):
    result = invoke_cli(f"evaluate model {labelled} --json")
    report, classifier = json.loads(result.stdout), cl_prompts.load("model")
    files = sorted(labelled.glob("[br]*/*"))
    names = [file.parent.name for file in files], classifier.predict(files)
    assert report["accuracy"] == pytest.approx(100 * metrics.accuracy_score(*names))
    assert report["class_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(*names))
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(*names, average=None)
    rows = [[each[key] for key in ("precision", "recall", "images")] for each in report["classes"]]
    assert np.allclose(rows, np.stack([100 * precisions, 100 * recalls, counts], axis=1))
    assert report["confusions"] == [{"label": "blue", "predicted": "red", "images": 2}]
    probabilities = classifier.probabilities(files).amax(dim=1).numpy()
    gaps = np.bincount((15 * probabilities).astype(int), probabilities - np.equal(*names))
    assert report["calibration_error"] == pytest.approx(100 * abs(gaps).sum() / 11, abs=1e-3)
    known, unknown = map(classifier.known_scores, (files, list(labelled.glob("green/*"))))
    expected_auroc = 100 * float((known[:, None] > unknown).float().mean())
    assert report["known_auroc"] == pytest.approx(expected_auroc)
    assert (report["images"], report["unknown_images"], report["learned_images"]) == (11, 3, 0)
    assert "lacks 1 of these classes" in result.stderr


def test_page_has_the_matrix_and_mistakes_with_names_as_text(labelled, monkeypatch):
    name = "<img src=x onerror=\"a('b')\">&\x1b"
    cl_prompts.rename("model", "red", name)
    (labelled / "red").rename(labelled / name)
    result = invoke_cli(f"evaluate model {labelled} --out page")
    assert re.search(r"Accuracy +81\.8%", result.stdout) and "\x1b" not in result.stdout
    html = Path("page/index.html").read_text()
    assert "<img src=x" not in html and name[:-1] + r"\x1b" in unescape(html)
    matrix = re.search(r'id="matrix".*?</table>', html, re.DOTALL)[0]
    assert re.findall(r">(\d*)</td>", matrix) == ["4", "2", "", "5"]
    pictures = [base64.b64decode(each) for each in re.findall(r'base64,(.*?)"', html)]
    colours = [np.mean(Image.open(io.BytesIO(each)), axis=(0, 1)).argmax() for each in pictures]
    assert colours == [0, 0] and "wrong-0.png" in html

    monkeypatch.setattr(page, "_MAX_MATRIX_SIZE", 1)
    cl_prompts.load("model").evaluate(labelled, out="page/index.html")  # replaces its own page
    assert "the 1 classes in the most mistakes" in Path("page/index.html").read_text()
    Path("mine.html").write_text("mine")
    assert (
        "not an evaluation page" in invoke_cli(f"evaluate model {labelled} --out mine.html").stderr
    )
    assert Path("mine.html").read_text() == "mine"


def test_evaluate_finds_the_test_split_and_counts_learned_images(model_directory, image_directory):
    classifier = cl_prompts.load("model")
    assert classifier.evaluate(image_directory)["images"] == 6
    assert classifier.evaluate("update-0/red", label="red")["learned_images"] == 10
    with pytest.raises(UserError, match="no image of the model's classes"):
        classifier.evaluate("update-0/red", label="rose")


def test_learn_sets_a_threshold_that_rejects_other_colours(backbone, write_update):
    settings = {"backbone": backbone, "strategy": "frozen", "head": "lda", "precision": "fp32"}
    cl_prompts.learn("model", write_update(red=45, blue=45), **settings)
    assert cl_prompts.load("model").known_threshold is None  # 18 held-out images
    cl_prompts.learn("model", write_update(green=30))
    classifier, images = cl_prompts.load("model"), write_update(red=20, green=20, white=10)
    report = classifier.evaluate(images)
    assert report["known_accepted"] > 80 and report["unknown_rejected"] == 100
    assert classifier.predict(sorted(images.glob("white/*")), unknown=True) == ["unknown"] * 10
    assert (
        invoke_cli(f"predict model {images}/white/0.png --unknown").stdout.split()[1] == "unknown"
    )


def test_calibrate_replaces_the_threshold_and_temperature(model_directory, write_update):
    assert "Set one with `calibrate`" in invoke_cli("predict model update-0 --unknown").stderr
    assert "update-0 has 0" in invoke_cli("calibrate model update-0").stderr
    images = write_update(red=20, blue=20)
    for index in range(12):
        (images / f"red/{index}.png").rename(images / f"blue/wrong-{index}.png")
    result = json.loads(invoke_cli(f"calibrate model {images} --json").stdout)
    classifier, files = cl_prompts.load("model"), sorted(images.glob("*/*"))
    assert classifier.known_threshold == result["known_threshold"]
    assert classifier.known_threshold == pytest.approx(classifier.known_scores(files).sort()[0][1])
    assert float(classifier.probabilities(files).amax(1).mean()) == pytest.approx(28 / 40, abs=0.03)


def test_threshold_option_and_a_class_named_unknown(labelled):
    files = sorted(labelled.glob("*/*"))
    scores = cl_prompts.load("model").known_scores(files)
    threshold = float(scores.sort().values[3:5].mean())
    output = invoke_cli(f"predict model {labelled} --json --threshold {threshold}").stdout
    rows = list(map(json.loads, output.splitlines()))
    assert [row["known_score"] for row in rows] == pytest.approx(scores.tolist())
    assert [row["label"] == "unknown" for row in rows] == (scores < threshold).tolist()
    cl_prompts.rename("model", "red", "unknown")
    assert "Rename it" in invoke_cli(f"predict model {labelled} --threshold 0").stderr


def test_csv_has_a_header_and_no_formula(model_directory):
    cl_prompts.rename("model", "red", '=SUM(1,"2")\n')
    shutil.copy("update-0/red/0.png", "@a.png")
    (row,) = csv.DictReader(io.StringIO(invoke_cli("predict model @a.png --csv --top-k 9").stdout))
    expected = json.loads(invoke_cli("predict model @a.png --json --top-k 9").stdout)
    assert row == {
        "path": "'@a.png",
        "label": '\'=SUM(1,"2")\\n',
        "probability": str(expected["probability"]),
        "known_score": str(expected["known_score"]),
        "label_2": "blue",
        "probability_2": str(expected["top"][1]["probability"]),
    }
    assert "not both" in invoke_cli("predict model @a.png --csv --json").stderr


def test_zero_shot_needs_no_model_directory(clip, write_update):
    images = write_update(red=2, blue=2)
    command = f"predict zero-shot {images} --backbone {clip} --json --class blue"
    assert "two or more classes" in invoke_cli(command).stderr
    result = invoke_cli(command, "--class", "red", "--set", 'templates=["a {} square"]')
    assert list(Path().iterdir()) == [Path(images.name)]
    settings = {"strategy": "zero-shot", "backbone": clip, "templates": ["a {} square"]}
    cl_prompts.learn("model", images, **settings)
    expected = invoke_cli(f"predict model {images} --json --class blue --class red")
    assert result.stdout == expected.stdout != ""
