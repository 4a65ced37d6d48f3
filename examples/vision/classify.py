"""Says what images show, with a published ResNet."""

import argparse
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import kina
from common import command
from common.arrays import place
from vision import resnet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, about = parser.add_argument, f"a hub name or a folder (default: {resnet.DEFAULT_MODEL})"
    add("images", nargs="+", type=Path, metavar="IMAGE", help="a JPEG, a PNG or the like")
    add("--from", dest="source", default=resnet.DEFAULT_MODEL, metavar="MODEL", help=about)
    add("--top", type=command.count, default=5, metavar="K", help="classes to list (default: 5)")
    command.add_device_flag(parser)
    flags = parser.parse_args()

    model = resnet.load(flags.source)
    network = kina.jit(resnet.SOURCE, placement=flags.placement)
    classify = network.classify.bind(place(model.weights, flags.placement))
    top, unread = min(flags.top, len(model.labels)), 0
    for path in flags.images:
        try:
            pixels = place(model.pixels(resnet.open_image(path)), flags.placement)
        except command.Refusal as error:
            if not flags.images[1:]:
                raise
            command.report(error)
            unread += 1
            continue
        chances, classes = kina.to_host(classify(pixels, top, model.is_multi_label))
        if flags.images[1:]:
            print(f"{path}:")
        for chance, index in zip(chances, classes, strict=True):
            print(f"{chance:6.1%}  {model.labels[index]}")
    if unread:
        raise command.Refusal(f"{unread} of the {len(flags.images)} files could not be read")


if __name__ == "__main__":
    sys.exit(command.start(main))
