"""Imports between the folders of the package go one way."""

import ast
import sys

import pytest
from kit import ROOT

BASE = {
    "errors",
    "files",
    "limits",
    "model_files",
    "names",
    "settings",
    "signature",
    "sizes",
    "specialisation",
    "symbolic",
}
MAY_IMPORT = {
    **dict.fromkeys(BASE, BASE),
    "dialects": BASE | {"xdsl", "numpy"},
    "frontend": BASE | {"xdsl", "numpy", "dialects"},
    "transforms": BASE | {"xdsl", "numpy", "dialects"},
    "interpreter": BASE | {"xdsl", "numpy", "dialects", "runtime"},
    "codegen": BASE | {"xdsl", "dialects", "transforms"},
    "targets": BASE | {"xdsl", "numpy", "dialects", "transforms", "codegen", "backend"},
    "backend": BASE | {"xdsl", "dialects", "codegen"},
    "runtime": BASE | {"numpy"},
}
MAY_IMPORT["compiler"] = {*MAY_IMPORT, "kina", "xdsl", "numpy"}
MAY_IMPORT["torch"] = BASE | {"compiler", "frontend", "runtime", "numpy"}
MAY_IMPORT["notebook"] = BASE | {"compiler"}
MAY_IMPORT["lsp"] = {"kina", "dialects", "frontend", "names", "lsprotocol", "pygls"}
MAY_IMPORT["highlight"] = {"pygments"}
MAY_IMPORT["tools"] = {*MAY_IMPORT, "kina", "xdsl", "numpy"}
MAY_IMPORT["__init__"] = BASE | {"compiler", "runtime"}

PACKAGE = ROOT / "kina"
PARTS = sorted(
    {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
)


def imported_names(path):
    """The full name of all that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{package}{alias.name}" for alias in node.names)


def imports(path):
    """The parts of Kina, and the other packages, that a file imports."""
    for name in imported_names(path):
        # The math functions are written with the dialects alone, so a transform may use them.
        first, *rest = name.replace("kina.codegen.math.", "kina.dialects.").split(".")
        yield rest[0] if first == "kina" and rest else first


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_what_is_below_it(part):
    allowed = MAY_IMPORT[part] | {part, "typing_extensions"} | sys.stdlib_module_names
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert {
        (str(file), name) for file in files for name in imports(file) if name not in allowed
    } == set()


def test_the_math_functions_import_only_the_dialects():
    files = (PACKAGE / "codegen" / "math").glob("*.py")
    used = {name for file in files for name in imports(file)}
    assert used <= {"dialects", "xdsl"} | sys.stdlib_module_names


def test_the_lowering_shares_no_definition_with_the_evaluator():
    def uses_them(file):
        return any(name.startswith("kina.dialects.kina.semantics") for name in imported_names(file))

    users = {str(file.relative_to(PACKAGE)) for file in PACKAGE.rglob("*.py") if uses_them(file)}
    assert users == {"interpreter/tensors.py", "frontend/builtins/folding.py"}


def targets_imported_by(folder):
    names = (name for file in folder.rglob("*.py") for name in imported_names(file))
    return {name.split(".")[2] for name in names if name.startswith("kina.targets.")}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_target_imports_no_other(target):
    assert targets_imported_by(PACKAGE / "targets" / target) == {target}


def test_only_the_compiler_joins_transforms_to_targets():
    assert targets_imported_by(PACKAGE / "compiler") == {"cpu", "cuda"}
    for part in "dialects", "transforms", "codegen", "backend":
        assert not targets_imported_by(PACKAGE / part), part
