"""The C that fills a tree from a safetensors file, and the facts that it shares with Python."""

from kina.backend.native import CObject
from kina.names import KEYWORDS, WORD_CONSTANTS
from kina.runtime.saving import LONE_LEAF, TREE_FORMAT

_RESERVED_NAMES = ",".join(f'"{word}"' for word in sorted({*KEYWORDS, *WORD_CONSTANTS}))
_FLAGS = (
    f"-DKINA_RESERVED_NAMES={_RESERVED_NAMES}",
    f'-DKINA_LONE_LEAF="{LONE_LEAF}"',
    f"-DKINA_TREE_FORMAT={TREE_FORMAT}",
    "-Os",
)
LOADER_OBJECTS = [
    CObject(name, name, _FLAGS, is_baseline=True)
    for name in ("load", "safetensors", "tree_checksum")
]
