import sys

from kit import ROOT, command

from kina.dialects.kina import Kina


def test_the_reference_is_current_and_has_every_op():
    text = command(sys.executable, ROOT / "scripts" / "dialect_reference.py").stdout
    assert all(f"`{op.name}`" in text for op in Kina.operations)
    fix = "run: scripts/run python scripts/dialect_reference.py > docs/dialect.md"
    assert (ROOT / "docs" / "dialect.md").read_text("utf-8") == text, fix
