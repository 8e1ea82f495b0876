"""Installed outside the checkout, with NumPy alone, `xattn check` passes."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from scripts import ROOT


def run(*command, cwd, status=0):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900, check=False
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", cwd=source)
    (built,) = (source / "dist").glob("*.whl")
    return str(built)


def git_url(source):
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-qm", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.slow
@pytest.mark.network
def test_xattn_check_passes_with_numpy_alone(package, tmp_path):
    source, home = tmp_path / "source", tmp_path / "env"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(home, symlinks=os.name != "nt")
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    run(*pip, "install", "--quiet", "--no-compile", package(source), cwd=tmp_path)

    out = run(scripts / "xattn", "check", cwd=tmp_path)
    assert out.splitlines()[-1].startswith("PASS")
    assert {line.split()[0] for line in out.splitlines() if "| pass" in line} == {"numpy"}
    for arguments, fix in (
        (["--backend", "torch"], "pip install 'xattn[torch]'"),
        (["--device", "cuda"], "needs PyTorch or JAX"),
        (["--dtype", "bfloat16"], "pip install ml_dtypes"),
    ):
        module = (scripts / "python", "-m", "xattn", "check")
        (line,) = run(*module, *arguments, cwd=tmp_path, status=2).splitlines()
        assert fix in line
