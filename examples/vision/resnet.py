"""A published ResNet's weights as `model.kina` takes them, and the pixels that it expects."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import published
from common.command import Refusal, optional
from common.published import Config

SOURCE = Path(__file__).with_name("model.kina")
DEFAULT_MODEL = "microsoft/resnet-50"

_PREPROCESSOR = "preprocessor_config.json"
_HARMLESS = """_name_or_path _out_features _out_indices architectures dtype label2id out_features
    out_indices problem_type stage_names torch_dtype transformers_version"""
_SQUASHED_FROM = 384  # At this size and above, transformers scales to a square and crops nothing.
_LONGEST_SCALED = 4096  # Of a longer strip only the centre is scaled, or it could take gigabytes.


@dataclass
class Model:
    weights: dict[str, Any]
    labels: list[str]
    size: int  # the side of the square that the model sees
    crop: float  # the share of an image's shorter side that is in that square
    resample: int  # Pillow's number for a filter

    def pixels(self, path: Path) -> np.ndarray:
        """Bytes of the shape [size, size, 3]."""
        image, size = _open_upright(path), self.size
        if size >= _SQUASHED_FROM:
            return np.asarray(image.resize((size, size), self.resample))
        width, height = (int(int(size / self.crop) * side / min(image.size)) for side in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        box = (left, top, left + size, top + size)
        if max(width, height) > _LONGEST_SCALED:
            box = tuple(np.multiply(box, 2 * image.size) / (2 * (width, height)))
            return np.asarray(image.resize((size, size), self.resample, box))
        return np.asarray(image.resize((width, height), self.resample).crop(box))


def _open_upright(path: Path) -> Any:
    pillow, operations = optional("PIL.Image", "vision"), optional("PIL.ImageOps", "vision")
    with path.open("rb") as file:
        try:
            image = operations.exif_transpose(saved := pillow.open(file))
        except pillow.UnidentifiedImageError:
            raise Refusal(f"{path} is not an image of a kind that Pillow reads") from None
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise Refusal(f"cannot read the image {path}: {error}") from None
    # `convert` would clip deeper greys at 255, and not scale them.
    if image.mode.startswith("I;16") or (image.mode, saved.format) == ("I", "PPM"):
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        grey = np.asarray(image)
        if not 0 <= grey.min() <= grey.max() <= 1:
            raise Refusal(
                f"{path} has values from {grey.min():g} to {grey.max():g}, and does not say "
                "which is white: save it with 8 or 16 unsigned bits"
            )
        image = pillow.fromarray(np.rint(255 * grey).astype(np.uint8))
    # What is transparent shows white, as it does in a viewer.
    white = pillow.new("RGBA", image.size, "white")
    return pillow.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def load(source: str) -> Model:
    folder = published.fetch(source, [_PREPROCESSOR], _read_config, "vision")
    shapes, labels = _read_config(folder)
    tree = published.load_weights(folder, shapes, _outputs_last, "resnet")
    weights = {
        "stem": tree["embedder"]["embedder"],
        "stages": tuple(_stage(stage["layers"]) for stage in tree["encoder"]["stages"]),
        "classifier": tree["classifier"]["_1"],
    }
    config = Config.load(folder / _PREPROCESSOR)
    for name in "do_resize", "do_rescale", "do_normalize":
        config.choice(name, True)
    config.choice("rescale_factor", 1 / 255)
    for ours, theirs in ("mean", "image_mean"), ("deviation", "image_std"):
        weights[ours] = _channels(config, theirs)
    if not weights["deviation"].all():
        raise config.refusal("image_std", "pixels cannot be divided by 0")
    if isinstance(size := config.get("size", int | dict), dict):
        config.values["size"] = size.get("shortest_edge")
    size, crop = config.size("size"), config.number("crop_pct", 0.875)
    if crop > 1:
        raise config.refusal("crop_pct", "it is a share of the image, so at most 1")
    model = Model(weights, labels, size, crop, config.choice("resample", 3, 0, 1, 2, 4, 5))
    config.refuse_unread("feature_extractor_type image_processor_type")
    return model


def _channels(config: Config, name: str) -> np.ndarray:
    """A number for each of red, green and blue."""
    values = config.get(name, object, 0.5)
    values = values if isinstance(values, list) else [values] * 3
    if len(values) != 3 or not all(type(v) in (int, float) and abs(v) < 1e30 for v in values):
        raise config.refusal(name, "it must be a number, or a list of three")
    return np.array(values, np.float32)


def _outputs_last(_: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch keeps a kernel as [out, in, height, width], and Kina as [height, width, in, out]."""
    moved = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
    return np.ascontiguousarray(moved, np.float32)


def _stage(blocks: tuple[Any, ...]) -> dict[str, Any]:
    def stack(*trees: Any) -> Any:
        if isinstance(trees[0], dict):
            return {name: stack(*(tree[name] for tree in trees)) for name in trees[0]}
        return tuple(map(stack, *trees)) if isinstance(trees[0], tuple) else np.stack(trees)

    return {"first": blocks[0], "rest": stack(*blocks[1:])}


def _read_config(folder: Path) -> tuple[dict[str, tuple[int, ...] | None], list[str]]:
    """The tensors that the model has, and the names of its classes."""
    config = Config.load(folder / published.CONFIG)
    fixed = {"model_type": "resnet", "layer_type": "bottleneck", "hidden_act": "relu"}
    fixed |= {
        "num_channels": 3,
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    for name, value in fixed.items():
        config.choice(name, value)
    depths, widths = (config.get(name, list, []) for name in ("depths", "hidden_sizes"))
    for name, sizes in ("depths", depths), ("hidden_sizes", widths):
        if len(sizes) != 4 or not all(type(size) is int and size > 1 for size in sizes):
            raise config.refusal(name, "it needs four whole numbers above 1")
    names = config.get("id2label", dict, {"0": "LABEL_0", "1": "LABEL_1"})
    labels = [names.get(str(n), str(n)) for n in range(len(names))]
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
    return shapes, labels


def _unit(name: str, inputs: int, outputs: int, size: int) -> dict[str, tuple[int, ...] | None]:
    parts = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], (outputs,))
    norm = {
        f"{name}.normalization.{k}": v for k, v in (parts | {"num_batches_tracked": None}).items()
    }
    return norm | {f"{name}.convolution.weight": (outputs, inputs, size, size)}
