"""Draws the README's chart from the tables of docs/performance.md, so that the two agree."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
SECTIONS = "Published models", "Whole steps", "Narrow groups"
KINA, PEER = "#c2410c", "#94a3b8"


def table_of(section):
    """The first table under that heading, as a dict for each row."""
    text = (DOCS / "performance.md").read_text("utf-8").partition(f"## {section}\n")[2]
    lines = next(part for part in text.split("\n\n") if part.startswith("|")).splitlines()
    header, _, *rows = ([cell.strip(" `*") for cell in line[1:-1].split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw(axes, section):
    names, ratios, peers = [], [], []
    for row in table_of(section):
        (_, name), _, _, *times, (_, ratio) = row.items()
        names.append(name)
        ratios.append(float(ratio))
        peers.append(min((float(ms.replace(",", "")), peer) for peer, ms in times if ms)[1])
    places = range(len(names))
    ours = axes.barh([place - 0.2 for place in places], ratios, 0.4, color=KINA)
    theirs = axes.barh([place + 0.2 for place in places], 1, 0.4, color=PEER)
    axes.bar_label(ours, [f"Kina {ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.bar_label(theirs, peers, padding=3, fontsize=8)
    axes.set_yticks(places, names)
    axes.set(title=section, xlabel="speed / the fastest peer's", xlim=(0, 1.45 * max(1, *ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure, panels = plt.subplots(ncols=len(SECTIONS), figsize=(12, 4), layout="constrained")
    for axes, section in zip(panels, SECTIONS, strict=True):
        draw(axes, section)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kina"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None})
