"""A published ResNet's weights as `model.kina` takes them, and the pixels that it expects."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import published
from common.command import Refusal, optional, refusing
from common.published import Config, Shapes

SOURCE = Path(__file__).with_name("model.kina")
DEFAULT_MODEL = "microsoft/resnet-50"

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "ConvNextImageProcessor"
_HARMLESS = "*out_features *out_indices architectures label2id stage_names"
_SQUASHED_FROM = 384  # At this size and above, transformers scales to a square and crops nothing.
_LONGEST_STRIP = 20  # Of a longer one only the centre is scaled, or it could take gigabytes.
_MULTI_LABEL = "multi_label_classification"
_ORIENTATION = 0x0112


class Model(NamedTuple):
    weights: dict[str, Any]
    labels: list[str]
    is_multi_label: bool
    processor: Any  # transformers', which scales, crops and normalises

    def pixels(self, image: Any) -> np.ndarray:
        """Floats of the shape [height, width, 3], from an RGB image of Pillow."""
        if self.processor.size["shortest_edge"] < _SQUASHED_FROM:
            x, y = (max(side - _LONGEST_STRIP * min(image.size), 0) // 2 for side in image.size)
            image = image.crop((x, y, image.width - x, image.height - y))
        found = self.processor(image, input_data_format="channels_last")["pixel_values"][0]
        return np.ascontiguousarray(found.transpose(1, 2, 0), np.float32)


def open_image(path: Path) -> Any:
    """As a viewer shows it: upright, and white where it is transparent."""
    pillow, operations = optional("PIL.Image", "vision"), optional("PIL.ImageOps", "vision")
    quietly = warnings.catch_warnings(action="ignore")  # Pillow warns of odd metadata.
    with refusing(f"cannot read the image {path}"), quietly, pillow.open(path) as saved:
        # `convert` would clip deeper greys at 255, and not scale them.
        is_deep = saved.mode.startswith(("I", "F"))
        image = (pillow.fromarray(_grey_bytes(saved, path)) if is_deep else saved).convert("RGBA")
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
        # Turning an image writes its tags again, which can fail, so it gets only this one.
        with suppress(Exception):
            image.getexif()[_ORIENTATION] = saved.getexif()[_ORIENTATION]
    return operations.exif_transpose(image).convert("RGB")


def _grey_bytes(image: Any, path: Path) -> np.ndarray:
    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    grey, white = np.asarray(image), 65535 if has_16_bits else 1
    if not 0 <= grey.min() <= grey.max() <= white:
        raise Refusal(
            f"{path} has values from {grey.min():g} to {grey.max():g}, and does not say "
            "which is white: save it with 8 or 16 unsigned bits"
        )
    shown = np.where(grey == image.info.get("transparency", -1), 1, grey / white)
    return np.rint(255 * shown).astype(np.uint8)


def load(source: str) -> Model:
    folder = published.fetch(source, [_PREPROCESSOR], _read_config)
    shapes, labels, is_multi_label = _read_config(folder)
    tree = published.load_weights(folder, shapes, "resnet", [], _outputs_last)
    stages = (stage["layers"] for stage in tree["encoder"]["stages"])
    weights = {
        "stem": tree["embedder"]["embedder"],
        "stages": tuple({"first": first, "rest": _stacked(*rest)} for first, *rest in stages),
        "classifier": tree["classifier"]["_1"],
    }
    config, pillow = Config.load(folder / _PREPROCESSOR), optional("PIL.Image", "vision")
    config.choice("feature_extractor_type", "ConvNextFeatureExtractor")
    config.choice("image_processor_type", *(_PROCESSOR + kind for kind in ("", "Fast", "Pil")))
    kind = published.transformers().ConvNextImageProcessorPil
    with refusing(f"{config.where} cannot prepare an image"), np.errstate(all="raise"):
        model = Model(weights, labels, is_multi_label, kind.from_dict(config.values))
        model.pixels(pillow.new("RGB", (8, 8)))
    return model


def _outputs_last(tensor: np.ndarray) -> np.ndarray:
    """PyTorch keeps a kernel as [out, in, height, width], and Kina as [height, width, in, out]."""
    moved = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    return np.ascontiguousarray(moved, np.float32)


def _stacked(*trees: Any) -> Any:
    if hasattr(trees[0], "keys"):
        return {name: _stacked(*(tree[name] for tree in trees)) for name in trees[0]}
    return tuple(map(_stacked, *trees)) if isinstance(trees[0], tuple) else np.stack(trees)


def _read_config(folder: Path) -> tuple[Shapes, list[str], bool]:
    """The tensors that the model has, the names of its classes, and whether several can hold."""
    config = Config.of_model(folder, "resnet")
    config.require(layer_type="bottleneck", hidden_act="relu", num_channels=3)
    config.require(downsample_in_first_stage=False, downsample_in_bottleneck=False)
    depths, widths = config.get("depths", []), config.get("hidden_sizes")
    for name, sizes in ("depths", depths), ("hidden_sizes", widths):
        if len(sizes) != 4 or min(sizes) < 2:
            raise config.refusal(name, "it needs four whole numbers above 1")
    names = config.get("id2label")
    labels = [names.get(n, str(n)) for n in range(len(names))]
    problem = config.choice("problem_type", "single_label_classification", _MULTI_LABEL)
    inputs = config.size("embedding_size")
    config.refuse_unread(_HARMLESS)

    shapes = _unit("embedder.embedder", 3, inputs, 7)
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        for n in range(depth):
            block = f"encoder.stages.{stage}.layers.{n}"
            if inputs != width or (stage and not n):
                shapes |= _unit(f"{block}.shortcut", inputs, width, 1)
            shapes |= _unit(f"{block}.layer.0", inputs, width // 4, 1)
            shapes |= _unit(f"{block}.layer.1", width // 4, width // 4, 3)
            shapes |= _unit(f"{block}.layer.2", width // 4, width, 1)
            inputs = width
    shapes |= {"classifier.1.weight": (len(labels), inputs), "classifier.1.bias": (len(labels),)}
    return shapes, labels, problem == _MULTI_LABEL or len(labels) == 1


def _unit(name: str, inputs: int, outputs: int, size: int) -> Shapes:
    shapes: Shapes = {f"{name}.convolution.weight": (outputs, inputs, size, size)}
    for part in "weight", "bias", "running_mean", "running_var":
        shapes[f"{name}.normalization.{part}"] = (outputs,)
    return shapes | {f"{name}.normalization.num_batches_tracked": None}
