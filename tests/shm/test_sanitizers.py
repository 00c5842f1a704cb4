"""stress.c under the compiler's sanitizers."""

import subprocess
from pathlib import Path

import pytest

SHM = Path(__file__).parents[2] / "shm"


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_stress(tmp_path, sanitizer):
    program = tmp_path / "stress"
    flags = ["-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{SHM}"]
    # Without -fno-builtin, gcc may inline a memcpy where the sanitizer cannot see it.
    flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-fno-builtin"]
    sources = [SHM / "ring.c", Path(__file__).with_name("stress.c")]
    subprocess.run(["gcc", *flags, *sources, "-o", program], check=True, timeout=120)
    # Older sanitizers cannot place their shadow memory under newer kernels' address randomization.
    run = subprocess.run(["setarch", "-R", program], capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    assert run.stdout == "3000 messages, 1 evicted\n"
