"""Installed outside the checkout, from a wheel and from a git URL, stepring runs its main job."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import SMOLLM2, SMOLLM2_REVISION
from tests.compatibility.descriptors import PUBLIC
from tests.daemon import ROOT

pytestmark = pytest.mark.timeout(1800)


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= options.pop("env", {})
    return subprocess.run(command, check=True, text=True, timeout=1500, env=env, **options).stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """Of one new environment, which gets its dependencies from stepring's metadata alone."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def assert_has_the_public_protos(site_packages, scratch):
    installed = site_packages.glob("stepring/**/*.proto")
    assert sorted(str(each.relative_to(site_packages)) for each in installed) == sorted(PUBLIC)
    for name, include in ("installed", site_packages), ("source", ROOT / "proto"):
        protoc = sys.executable, "-m", "grpc_tools.protoc", f"-I{include}", "--include_source_info"
        run(*protoc, f"-o{name}", *PUBLIC, cwd=scratch)
    assert (scratch / "installed").read_bytes() == (scratch / "source").read_bytes()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(scripts, source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # By way of the source distribution, which so has to be whole too.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, stdout=subprocess.DEVNULL)
        [requirement] = tmp_path.glob("*.whl")
    run(scripts / "pip", "uninstall", "--quiet", "--yes", "stepring")
    options = "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"
    run(scripts / "pip", "install", *options, requirement)

    where = "import executor, shm, stepring, workers; print(executor.__file__, shm.__file__)"
    where += "; from workers.kernels import _draw, _native"  # which a build may leave out
    found = run(scripts / "python", "-c", where, cwd=tmp_path, stdout=subprocess.PIPE)
    assert all(path.startswith(str(scripts.parent)) for path in found.split())
    assert_has_the_public_protos(Path(found.split()[0]).parents[1], tmp_path)
    env = {
        "PATH": f"{scripts}:{os.environ['PATH']}",
        "MODEL": SMOLLM2,
        "REVISION": SMOLLM2_REVISION,
        "PROMPT": "What is the capital of France?",
    }
    if source == "wheel":
        env["HF_HOME"] = str(tmp_path / "empty cache")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = run(ROOT / "examples/first_run.sh", cwd=tmp_path, env=env, **pipes)
    assert "Paris" in output
    assert "loaded 30 of 30 layers" in output
    assert source != "wheel" or re.search(r"downloaded \d+ of 2\d\d MB", output)
