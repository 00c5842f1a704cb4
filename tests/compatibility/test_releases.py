"""What a release showed its users still holds. `record.py` says how to add a release."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.compatibility import descriptors, record, surface
from tests.daemon import ROOT
from tests.reference import Reference

pytestmark = pytest.mark.xdist_group("compatibility")

VERSIONS = sorted(each.name for each in surface.RELEASES.iterdir())
PROMPTS = ["The capital of France is", "1, 2, 3,"]
# Changes that were made on purpose, each with the word by which the changelog tells of it.
ANNOUNCED = {
    "0.1.0": {
        'settings: mooncake_protocol has lost `default "tcp"`': "--mooncake-protocol",
        "exports: stepring.Scheduler.__init__ has lost `depth=2`": "`depth`",
    },
}
RUN_AND_REPORT = """
import json, runpy, sys
del sys.argv[0]
found = runpy.run_path(sys.argv[0], run_name="__main__")
files = [each.__file__ for name, each in sys.modules.items() if name.split(".")[0] == "stepring"]
print(json.dumps({"outputs": found["outputs"], "files": files}))
"""


def run_released_scheduler(version, folder, address):
    release = surface.RELEASES / version
    descriptors.write_stubs(descriptors.load(release / surface.DESCRIPTORS), folder)
    shutil.copy(release / surface.SCHEDULER, folder)
    command = [sys.executable, "-E", "-c", RUN_AND_REPORT, surface.SCHEDULER, address, *PROMPTS]
    return folder, subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def observed(tiny_llama, tmp_path_factory):
    """All from one daemon, which the reading of the surface ends."""
    with record.serving(ROOT, tiny_llama) as daemon:
        schedulers = {
            version: run_released_scheduler(version, tmp_path_factory.mktemp("old"), daemon.address)
            for version in VERSIONS
        }
        return schedulers, record.read_surface(daemon)


@pytest.mark.parametrize("version", VERSIONS)
def test_nothing_is_removed_or_changed_unannounced(observed, version):
    _, today = observed
    found = surface.breaks(surface.load(surface.RELEASES / version), today)
    announced = ANNOUNCED.get(version, {})
    unannounced = [each for each in found if each not in announced]
    assert not unannounced, "\n".join([f"these break users of {version}:", *unannounced])
    assert set(announced) <= set(found), "a change was taken back; take it out of ANNOUNCED"
    since = (ROOT / "CHANGELOG.md").read_text().partition(f"\n## {version}")[0]
    assert [word for word in announced.values() if word not in since] == []


@pytest.mark.parametrize("version", VERSIONS)
def test_the_released_scheduler_runs_on_its_own_stubs(observed, version, tiny_llama):
    schedulers, _ = observed
    folder, finished = schedulers[version]
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout.splitlines()[-1])
    imported = {Path(file).relative_to(folder).name for file in report["files"]}
    assert imported == {"__init__.py", "executor_pb2.py", "executor_pb2_grpc.py"}

    reference = Reference(tiny_llama)
    tokenizer = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    for prompt, output in zip(PROMPTS, report["outputs"], strict=True):
        assert len(output) == 16
        reference.assert_greedy(tokenizer.encode(prompt).ids, output)
