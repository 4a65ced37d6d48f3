"""Short stories from a small grammar: a text that a model can learn to write in a minute."""

import random
import re
import tomllib
from pathlib import Path


def text(count: int = 1500) -> str:
    """Always the same stories, one to a line."""
    grammar = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    generator = random.Random(0)

    def expand(rule: str, cast: dict[str, str]) -> str:
        # Only `random` is promised to give the same numbers in every version of Python.
        choice = grammar[rule][int(generator.random() * len(grammar[rule]))]
        return re.sub(r"<(\w+)>", lambda found: expand(found[1], cast), choice).format_map(cast)

    casts = ({role: expand(role, {}) for role in ("hero", "friend", "thing")} for _ in range(count))
    return "".join(f"{expand('story', cast)}\n" for cast in casts)
