"""test_link.py runs this inside a network namespace of its own."""

import psutil

from stepring.v1 import executor_pb2 as pb
from tests.executor.transfer.support import assert_same_tokens, run_all


def pull_over_mooncake(model, reference):
    both = {"kv_transport": "mooncake", "insecure": True}
    sides = both | {"role": "prefill", "tp": 2}, both | {"role": "decode", "block_size": 32}
    with run_all(model, *sides) as (prefill, decode):
        assert_same_tokens(prefill, decode, reference)
        psutil.Process(prefill.worker_pids[0]).kill()
        prefill.wait_recovered()
        assert_same_tokens(prefill, decode, reference)
        prefill.client.set_role(pb.ROLE_DECODE)
        decode.client.set_role(pb.ROLE_PREFILL)
        assert_same_tokens(decode, prefill, reference)
