"""`stepring doctor` beside the real vllm-ascend, with the double for the NPUs."""

import re

import pytest

from tests.daemon import EXEC, cli


@pytest.mark.usefixtures("double")
def test_it_counts_the_npus_and_chooses_vllm():
    done = cli("doctor", "--device=npu", "--tp=2", "--listen=127.0.0.1:0", command=EXEC)
    assert done.returncode == 0, done.stdout
    assert re.search(r"^ok +devices +npu, \d+ visible\nok +backend +vllm$", done.stdout, re.M)
    assert "vllm-ascend 0.23" in " ".join(done.stdout.split())
