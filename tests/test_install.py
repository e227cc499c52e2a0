"""dryfit as users install it: outside the checkout, with no torch, and beside a training stack."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import envs

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([*envs.UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.releases
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize(("python", "resolution"), [("3.10", "lowest-direct"), ("3.13", "highest")])
def test_the_demo_works(tmp_path, wheel, source, python, resolution):
    subprocess.run([*envs.UV, "venv", "--python", envs.base_interpreter(python), tmp_path / "venv"], check=True)
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    declared = ["--requirement", ROOT / "pyproject.toml"]  # so that its lower bounds count as direct
    install = [
        *envs.UV,
        "pip",
        "install",
        "--python",
        tmp_path / "venv",
        "--resolution",
        resolution,
        package,
        *declared,
    ]
    subprocess.run(install, check=True, cwd=tmp_path)
    program = tmp_path / "venv" / "bin" / "dryfit"
    demo = subprocess.run([program, "demo", "--format", "json"], capture_output=True, text=True, cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert json.loads(demo.stdout)["findings"][0]["facts"]["value"] == 1681
    log = "OSError: [Errno 28] No space left on device\n"
    explained = subprocess.run([program, "explain", "-"], input=log, capture_output=True, text=True)
    assert "error[disk-full]" in explained.stdout, explained.stderr
    assert not list(envs.site_packages(tmp_path / "venv").glob("torch*"))


@pytest.mark.releases
@pytest.mark.parametrize("name", ["trl", "swift-3.1.0", "paddle"])
def test_installing_beside_a_training_stack_upgrades_nothing(wheel, name):
    pip = [sys.executable, "-m", "pip", "--python", envs.python(name)]
    plan = subprocess.check_output([*pip, "install", "--quiet", "--dry-run", "--report", "-", wheel])
    added = {entry["metadata"]["name"].lower().replace("_", "-") for entry in json.loads(plan)["install"]}
    present = {
        entry["name"].lower().replace("_", "-")
        for entry in json.loads(subprocess.check_output([*pip, "list", "--format", "json"]))
    }
    assert "dryfit" in added
    assert not added & present
