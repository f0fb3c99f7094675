"""The exports, run by the code in docs/export.md."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import cl_prompts
from cl_prompts import UserError
from cl_prompts.api.export import graph, onnx_file
from cl_prompts.backbones.random_models import save_random_vit
from cl_prompts.heads import LdaHead
from cl_prompts.laws.synthetic_images import write_synthetic_images
from tests.cli.test_commands import invoke_cli
from tests.test_docs import ROOT, find_code_blocks

pytestmark = pytest.mark.xdist_group("exports")  # build `merged_model` on one worker only

READ_PIXELS, RUN_ONNX, RUN_PT2, RUN_TIMM = find_code_blocks("export.md")


@pytest.fixture(scope="module")
def merged_model(tmp_path_factory):
    """A low-rank model with a crop that timm would round differently, and files of odd shapes."""
    root = tmp_path_factory.mktemp("merged")
    backbone = save_random_vit(root / "vit", depth=2, embed_dim=128, init_values=1.0)
    images = write_synthetic_images(root / "images", 25, ["red", "blue", "green", "pink"])
    settings = {"backbone": backbone, "image_size": 24, "test_crop": 0.9, "precision": "fp32"}
    settings |= {"rank": 2, "moment_rank": 4, "epochs": 1, "batch_size": 16}
    cl_prompts.learn(root / "model", images, strategy="coda-lora", **settings)
    rng, files = np.random.default_rng(0), []
    for index, source in enumerate(sorted(images.glob("*/[01].png"))):
        image = Image.open(source).resize((31 + 9 * index, 70 - 5 * index))
        noisy = np.asarray(image) // 2 + rng.integers(128, size=(*image.size[::-1], 3), dtype="u1")
        exif = Image.Exif()
        exif[274] = index + 1  # each orientation
        files.append(root / f"{index}.jpg")
        Image.fromarray(noisy).save(files[-1], exif=exif)
    return cl_prompts.load(root / "model"), files


@pytest.fixture(scope="module")
def onnx_path(merged_model, tmp_path_factory):
    return merged_model[0].export(tmp_path_factory.mktemp("onnx") / "shop.onnx")


def run_code(*blocks):
    exec("\n".join(blocks), namespace := {})
    return namespace


def read_batch(classifier, files):
    metadata = graph.build_metadata(classifier.model, classifier.transform)
    read_pixels, size = run_code(READ_PIXELS)["read_pixels"], metadata["image_size"]
    data = bytearray(b"".join(read_pixels(file, metadata) for file in files))
    return torch.frombuffer(data, dtype=torch.uint8).view(-1, size, size, 3)


def run_onnx(path, pixels):
    outputs = onnxruntime.InferenceSession(path).run(None, {"pixels": pixels.numpy()})
    return list(map(torch.from_numpy, outputs))


def assert_outputs_match(outputs, classifier, files):
    expected = classifier.probabilities(files), classifier.known_scores(files)
    assert_close(tuple(outputs), expected, atol=1e-3, rtol=1e-3)


def assert_is_small_and_anonymous(content, classifier):
    assert 1 < len(content) / (4 * classifier.model.tower.weight_count) < 1.2
    assert not [path for path in (ROOT, sys.prefix) if str(path).encode() in content]


@pytest.mark.parametrize("settings", [{}, {"squash": True, "interpolation": "bicubic"}])
def test_documented_preprocessing_equals_the_models(settings, merged_model):
    classifier, files = merged_model
    classifier = classifier.with_test_time(None)  # a copy
    classifier.metadata = classifier.metadata.model_copy(update=settings)
    Image.new("RGBA", (40, 33), (200, 0, 0, 99)).save("transparent.png")
    files = [*files, Path("transparent.png")]
    pixels = read_batch(classifier, files).permute(0, 3, 1, 2) / 255
    assert classifier.model(pixels).equal(classifier.logits(files))


def test_onnx_runs_with_only_onnxruntime_and_pillow(merged_model, onnx_path):
    classifier, files = merged_model
    blocker = "import sys; sys.modules.update(dict.fromkeys(['torch', 'cl_prompts', 'onnx']))"
    report = "print(json.dumps([classify(sys.argv[1:]), metadata]))"
    command = [sys.executable, "-c", "\n".join([blocker, READ_PIXELS, RUN_ONNX, report]), *files]
    labels, metadata = json.loads(subprocess.check_output(command, cwd=onnx_path.parent))
    assert labels == classifier.predict(files) and len(set(labels)) > 1
    assert metadata["known_threshold"] == classifier.known_threshold is not None
    for batch in (files, files[:1]):
        assert_outputs_match(run_onnx(onnx_path, read_batch(classifier, batch)), classifier, batch)
    assert_is_small_and_anonymous(onnx_path.read_bytes(), classifier)


def test_int8_is_smaller_and_independent_of_the_batch(merged_model, onnx_path):
    classifier, files = merged_model
    path, pixels = classifier.export("small.onnx", int8=True), read_batch(classifier, files)
    assert path.stat().st_size < 0.6 * onnx_path.stat().st_size
    scores = run_onnx(path, pixels)[1]
    assert_close(scores, classifier.known_scores(files), atol=0.02, rtol=0)
    assert_close(run_onnx(path, pixels[:1])[1], scores[:1], atol=1e-4, rtol=0)


def test_pt2_has_the_models_outputs_and_no_pickle(merged_model):
    classifier, files = merged_model
    path = classifier.export("shop.pt2")
    namespace = run_code(READ_PIXELS, RUN_PT2)
    assert namespace["classify"](files) == classifier.predict(files)
    for batch in (files, files[:1]):
        assert_outputs_match(namespace["model"](read_batch(classifier, batch)), classifier, batch)
    assert_is_small_and_anonymous(path.read_bytes(), classifier)
    assert b"data.pkl" not in path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert not [n for n in archive.namelist() if b'"use_pickle": true' in archive.read(n)]


def test_timm_has_the_models_probabilities(merged_model):
    quadratic, files = merged_model
    with pytest.raises(UserError, match="--linear-head"):
        quadratic.export("shop-timm", "timm")
    path = quadratic.export("shop-timm", "timm", linear_head=True)
    classifier = cl_prompts.load(files[0].parent / "model")
    images, head = sorted(files[0].parent.glob("images/*/*")), LdaHead(classifier.model.tower.width)
    pixels = torch.stack([classifier.transform(Image.open(image)) for image in images])
    head.update(classifier.model.encode(pixels)[0], torch.arange(4).repeat_interleave(25))
    classifier.model.statistics = head
    namespace = run_code(RUN_TIMM)
    assert namespace["classify"](files) == classifier.predict(files)
    images = torch.stack([namespace["transform"](Image.open(files[0]))])
    temperature = classifier.model.calibration.temperature
    expected = classifier.logits(files[:1])
    assert_close(namespace["model"](images) * temperature, expected, atol=0, rtol=1e-3)
    assert {p.name for p in path.iterdir()} == {"README.md", "config.json", "model.safetensors"}
    assert_is_small_and_anonymous(b"".join(map(Path.read_bytes, path.iterdir())), classifier)


def test_timm_export_resets_the_final_norm(backbone, write_update):
    images = write_update(red=4, blue=4)
    cl_prompts.learn("model", images, strategy="e2-lora", backbone=backbone, epochs=1)
    classifier, files = cl_prompts.load("model", precision="fp32"), sorted(images.glob("*/*"))
    classifier.export("shop-timm", "timm")
    namespace = run_code(RUN_TIMM)
    logits = namespace["model"](torch.stack([namespace["transform"](Image.open(f)) for f in files]))
    assert_close(logits.softmax(dim=1), classifier.probabilities(files), atol=1e-4, rtol=0)


def test_clip_export_has_no_text_tower(clip, image_directory):
    classifier = cl_prompts.load_zero_shot(["cat", "dog"], backbone=clip, precision="fp32")
    program = torch.export.load(classifier.export("clip.pt2"))
    files = sorted(image_directory.glob("test/*/0.png"))
    assert_outputs_match(program.module()(read_batch(classifier, files)), classifier, files)
    element_count = sum(tensor.numel() for tensor in program.constants.values())
    assert element_count < classifier.model.tower.text.embedding.weight.numel()
    with pytest.raises(UserError, match="its backbone is open_clip's"):
        classifier.export("clip", "timm")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out --format timm", "do not merge into the weights"),
        ("out", "Give --format"),
        ("out.onnx --format pt2", "contradicts"),
        ("out.pt2 --int8", "only to the format onnx"),
        ("model --format timm", "exists"),
    ],
)
def test_refusal_writes_nothing(arguments, message, backbone, write_update):
    settings = {"strategy": "vpt-shallow", "backbone": backbone, "epochs": 1}
    cl_prompts.learn("model", write_update(red=2, blue=2), **settings)
    paths = set(Path().rglob("*"))
    result = invoke_cli(f"export model {arguments}")
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert set(Path().rglob("*")) == paths


def test_timm_refuses_a_head_that_is_not_linear(backbone, write_update):
    cl_prompts.learn(
        "model", write_update(red=2, blue=2), strategy="frozen", head="ncm", backbone=backbone
    )
    with pytest.raises(UserError, match="NearestMeanHead, is not one linear layer"):
        cl_prompts.load("model").export("out", "timm")


def test_test_time_tuning_and_missing_extra_are_refused(merged_model, monkeypatch):
    with pytest.raises(UserError, match="test_time='zero'"):
        merged_model[0].with_test_time("zero").export("out.pt2")
    monkeypatch.setattr(onnx_file, "find_spec", lambda package: None)
    with pytest.raises(UserError, match=r"clprompts\[onnx\]"):
        merged_model[0].export("out.onnx")


def test_wrong_export_is_not_written(merged_model, monkeypatch):
    class Untraceable(graph.ServingModule):
        def forward(self, pixels):
            probabilities, scores = super().forward(pixels)
            return probabilities.roll(int(torch.compiler.is_exporting()), 1), scores

    monkeypatch.setattr(graph, "ServingModule", Untraceable)
    with pytest.raises(UserError, match="differ from the model's"):
        merged_model[0].export("out.pt2")
    assert not list(Path().iterdir())
