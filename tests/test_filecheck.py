"""Each lit test under `filecheck/`. `lit -v tests/filecheck` runs the same ones."""

import json
from pathlib import Path

import pytest
from kit import command

ROOT = Path(__file__).parent / "filecheck"
CASES = sorted(
    str(path.relative_to(ROOT))
    for path in ROOT.rglob("*")
    if path.suffix in (".mlir", ".kina", ".sexp") and not {"Inputs", "Output"} & set(path.parts)
)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Of the selected cases, from one run of lit, which is slow to start."""
    items = (item for item in request.session.items if item.path == request.path)
    paths = [ROOT / item.callspec.params["case"] for item in items]
    folder = tmp_path_factory.mktemp("lit")
    command("lit", f"--param=output={folder}", "-o", folder / "results.json", *paths, check=False)
    tests = json.loads((folder / "results.json").read_text("utf-8"))["tests"]
    return {test["name"].removeprefix("Kina :: "): test for test in tests}


@pytest.mark.parametrize("case", CASES)
def test_lit(case, results):
    assert results[case]["code"] == "PASS", results[case]["output"]
