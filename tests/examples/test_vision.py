"""Classifying images with a tiny ResNet."""

import json
import struct

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from safetensors.numpy import save_file
from sampling import long_case
from story_kit import log_softmax

from common.command import Refusal
from vision import classify, resnet

CONFIG = {
    "model_type": "resnet",
    "embedding_size": 4,
    "depths": [2, 3, 2, 2],
    "hidden_sizes": [8, 8, 12, 16],
    "id2label": {"0": "cat", "1": "dog", "2": "猫"},
}
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)


@pytest.fixture
def published(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    preprocessor = {"size": {"shortest_edge": 36}, "crop_pct": 0.9, "image_std": [0.2, 0.3, 0.4]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    rng, weights = np.random.default_rng(0), {}
    for name, shape in resnet._read_config(tmp_path)[0].items():
        if shape is None:
            weights[name] = np.zeros((), np.int64)
        elif name.endswith(("running_var", "normalization.weight")):
            weights[name] = rng.uniform(0.5, 1, shape).astype(np.float32)
        else:
            scale = 0.2 if len(shape) == 1 else np.prod(shape[1:]) ** -0.5
            weights[name] = rng.normal(0, scale, shape).astype(np.float32)
    named = {"resnet." * ("classifier" not in name) + name: w for name, w in weights.items()}
    save_file(named, tmp_path / "model.safetensors")
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path, weights


def logits_in_numpy(weights, x):
    def windows(x, size, stride):
        padded = np.pad(x, [(size // 2,) * 2] * 2 + [(0, 0)])
        return sliding_window_view(padded, (size, size), (0, 1))[::stride, ::stride]

    def unit(x, name, stride=1):
        w = weights[f"{name}.convolution.weight"]
        parts = "weight", "bias", "running_mean", "running_var"
        gain, bias, mean, variance = (weights[f"{name}.normalization.{part}"] for part in parts)
        y = np.einsum("hwikl,oikl->hwo", windows(x, w.shape[-1], stride), w)
        return (y - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = windows(unit(x, "embedder.embedder", 2).clip(0), 3, 2).max((-1, -2))
    for stage, depth in enumerate(CONFIG["depths"]):
        for n in range(depth):
            block, stride = f"encoder.stages.{stage}.layers.{n}", 2 if stage and not n else 1
            y = unit(unit(x, f"{block}.layer.0").clip(0), f"{block}.layer.1", stride).clip(0)
            x = (
                unit(y, f"{block}.layer.2") + (x if n else unit(x, f"{block}.shortcut", stride))
            ).clip(0)
    return weights["classifier.1.weight"] @ x.mean((0, 1)) + weights["classifier.1.bias"]


def test_an_image_gets_the_models_probabilities(published, call):
    folder, weights = published
    image = (PIXELS[2:38, 10:46] / 255 - 0.5) / [0.2, 0.3, 0.4]
    want = np.exp(log_softmax(logits_in_numpy(weights, image)))
    status, output, _ = call(classify.main, folder / "a.png", "--from", folder)
    chances, labels = zip(*(line.split("%  ") for line in output.splitlines()), strict=True)
    assert status == 0 and [*labels] == [CONFIG["id2label"][str(n)] for n in np.argsort(-want)]
    np.testing.assert_allclose([*map(float, chances)], 100 * np.sort(want)[::-1], atol=0.06)
    assert want.min() > 0.01


@long_case
def test_a_multi_label_model_gets_sigmoids(published, call):
    folder, weights = published
    config = CONFIG | {"problem_type": "multi_label_classification"}
    (folder / "config.json").write_text(json.dumps(config))
    logits = logits_in_numpy(weights, (PIXELS[2:38, 10:46] / 255 - 0.5) / [0.2, 0.3, 0.4])
    output = call(classify.main, folder / "a.png", "--from", folder)[1]
    assert float(output.split("%")[0]) == pytest.approx(100 / (1 + np.exp(-logits.max())), abs=0.06)


def shown(path, array, **options):
    Image.fromarray(array).save(path, **options)
    return np.asarray(resnet.open_image(path))


def test_images_as_cameras_and_editors_save_them(tmp_path):
    path, grey, exif = tmp_path / "b.png", PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    for name in "b.png", "b.tif":
        assert (shown(tmp_path / name, np.rot90(PIXELS), exif=exif) == PIXELS).all()
    # The second tag is a resolution, saved as text.
    tags = struct.pack("<IH" + 2 * "HHI4s" + "I", 8, 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72", 0)
    assert (shown(path, np.rot90(PIXELS), exif=b"Exif\0\0II*\0" + tags) == PIXELS).all()
    assert (shown(path, PIXELS, exif=b"Exif\0\0damaged") == PIXELS).all()
    assert (shown(path, np.dstack([PIXELS, 0 * grey])) == 255).all()
    for scale in np.uint8(1), np.uint16(257):
        got = shown(path, grey * scale, transparency=7 * int(scale))
        assert (got == np.where(grey == 7, 255, grey)[..., None]).all() and (grey == 7).any()


def test_what_cannot_be_read_is_refused(published, call):
    folder = published[0]
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:999])
    for name, message in (
        ("config.json", "cannot identify"),
        ("cut.png", "truncated"),
        ("b", "No such"),
    ):
        status, _, errors = call(classify.main, folder / name, "--from", folder)
        assert status == 1 and message in errors
    (folder / "config.json").write_text(json.dumps(CONFIG | {"layer_type": "basic"}))
    assert "layer_type = 'basic'" in call(classify.main, folder / "a.png", "--from", folder)[2]


def test_deep_greys_and_long_strips(published):
    folder, grey = published[0], PIXELS[..., 0]
    for name, array in ("b.pgm", grey * np.uint16(257)), ("b.tif", grey / np.float32(255)):
        assert (shown(folder / name, array) == grey[..., None]).all()
    with pytest.raises(Refusal, match="which is white"):
        shown(folder / "b.tif", grey * np.float32(9))
    pixels, strip = resnet.load(str(folder)).pixels, np.pad(PIXELS, [(0, 0), (3000, 3000), (0, 0)])
    assert (pixels(Image.fromarray(strip)) == pixels(Image.fromarray(PIXELS))).all()
    for size in (1, 1), (3, 3), (9, 3):
        np.testing.assert_allclose(
            pixels(Image.new("RGB", size, "red"))[9, 9], [2.5, -5 / 3, -1.25], 1e-6
        )


def test_a_bad_file_does_not_stop_the_others(published, call):
    folder = published[0]
    status, output, errors = call(classify.main, folder / "b", folder / "a.png", "--from", folder)
    assert status == 1 and "cat" in output and "No such file" in errors


@pytest.mark.parametrize(
    "change", [{"image_mean": [0.5, "a"]}, {"image_std": 0}, {"crop_pct": 87.5}, {"size": "36"}]
)
def test_a_bad_preprocessor_setting_is_named(published, change):
    (published[0] / "preprocessor_config.json").write_text(json.dumps({"size": 36} | change))
    with pytest.raises(Refusal, match="cannot prepare an image"):
        resnet.load(str(published[0]))
