"""test_link.py runs this inside a network namespace of its own."""

import subprocess
import sys

import psutil

from stepring.v1 import executor_pb2 as pb
from tests.executor.transfer.support import assert_same_tokens, run_all
from tests.reference import Reference


def main(model):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
    both, reference = {"kv_transport": "mooncake", "insecure": True}, Reference(model)
    sides = both | {"role": "prefill", "tp": 2}, both | {"role": "decode", "block_size": 32}
    with run_all(model, *sides) as (prefill, decode):
        assert_same_tokens(prefill, decode, reference)
        psutil.Process(prefill.worker_pids[0]).kill()
        prefill.wait_recovered()
        assert_same_tokens(prefill, decode, reference)
        prefill.client.set_role(pb.ROLE_DECODE)
        decode.client.set_role(pb.ROLE_PREFILL)
        assert_same_tokens(decode, prefill, reference)


if __name__ == "__main__":
    main(sys.argv[1])
