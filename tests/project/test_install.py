"""Kina as a user installs it: in a clean environment, far from the checkout."""

import shutil
import sys

import pytest
from kit import ROOT, command
from sampling import long_param

PROGRAM = "import nn in let f = fn(x: tensor<F32, [2, 2]>) { nn.relu(matmul(x, x) - 5) } in"
USE = """
import importlib.resources, sys, kina, numpy
assert kina.__file__.startswith(sys.prefix)
assert importlib.resources.files("kina").joinpath("py.typed").is_file()
for library in kina.compile("p.kina"), kina.load("libp.so"):
    assert (library.f(numpy.full((2, 2), 2, "f")) == 3).all()
"""

pytestmark = pytest.mark.skipif(
    not (shutil.which("uv") and shutil.which("git")), reason="needs uv and git"
)


@pytest.fixture
def project(tmp_path):
    """A copy of what a build reads, so that changes that are not committed count too."""
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "kina", folder / "kina", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "LICENSE", "README.md", ".gitignore":
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(project):
    command("uv", "build", "--wheel", "--python", sys.executable, cwd=project)
    return next(project.glob("dist/*.whl"))


def as_git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in ["init"], ["add", "."], [*identity, "commit", "-m", "All"]:
        command("git", *words, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, long_param(as_git_url)])
def test_install(package, project, tmp_path):
    command("uv", "venv", "--python", sys.executable, "env", cwd=tmp_path)
    command("uv", "pip", "install", "--python", "env", package(project), cwd=tmp_path)
    shutil.rmtree(project)
    (tmp_path / "p.kina").write_text(PROGRAM)
    programs = tmp_path / "env" / "bin"
    command(programs / "kinac", "p.kina", "-o", "libp.so", cwd=tmp_path)
    command(programs / "python", "-c", USE, cwd=tmp_path)
    assert "kina-reverse-ad" in command(programs / "kina-opt", "--help").stdout
