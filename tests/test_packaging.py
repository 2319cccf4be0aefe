"""The ways that people install it, each into a new environment outside the checkout."""

import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.router import clean_environment
from tests.support.tools import ROOT, need

pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, env=clean_environment(), text=True, capture_output=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """What a commit of the working tree would hold."""
    folder, git = tmp_path / "source", need("git")
    for name in run(
        git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(git, *author, *step, cwd=folder)
    return folder


def test_a_wheel_and_a_git_url_each_give_a_working_command(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=source)
    run(sys.executable, "-m", "venv", "fresh", cwd=tmp_path)
    pip, kvrouter = tmp_path / "fresh/bin/pip", tmp_path / "fresh/bin/kvrouter"
    chart = yaml.safe_load((source / "charts/kvrouter/Chart.yaml").read_text())
    for package in (*(tmp_path / "dist").glob("*.whl"), f"git+{source.as_uri()}"):
        run(pip, "install", "--constraint", ROOT / "constraints.txt", package, cwd=tmp_path)
        assert "round-robin" in run(
            kvrouter, "demo", "--requests", "20", "--port", "0", cwd=tmp_path
        )
        assert run(kvrouter, "--version", cwd=tmp_path) == f"kvrouter {chart['appVersion']}\n"
        installed = run(pip, "show", "--files", "kvrouter", cwd=tmp_path)
        assert all(
            f"static/{file.name}" in installed for file in (ROOT / "api/dashboard/static").iterdir()
        )
        run(pip, "uninstall", "--yes", "kvrouter", cwd=tmp_path)


def test_make_run_works_on_a_fresh_clone(source):
    output = run(
        need("make"), "run", f"PYTHON={sys.executable}", "ARGS=--requests 20 --port 0", cwd=source
    )
    assert "round-robin  hit rate" in output
