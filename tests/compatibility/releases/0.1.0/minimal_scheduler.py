"""A whole scheduler on the bare stubs: one batch, greedy, with two steps always in flight.

python examples/minimal_scheduler.py 127.0.0.1:7650 "The capital of France is" "1, 2, 3,"
"""

import itertools
import queue
import sys

import grpc
from tokenizers import Tokenizer

from stepring.v1 import executor_pb2 as pb
from stepring.v1.executor_pb2_grpc import ExecutorStub

MAX_TOKENS = 16

address, *prompts = sys.argv[1:]
stub = ExecutorStub(grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]))
info = stub.GetInfo(pb.GetInfoRequest(), timeout=10)
tokenizer = Tokenizer.from_str(
    stub.GetTokenizer(pb.GetTokenizerRequest(), timeout=10).tokenizer_json
)

requests: queue.SimpleQueue[pb.RunRequest | None] = queue.SimpleQueue()
responses = stub.Run(iter(requests.get, None), timeout=600)
requests.put(pb.RunRequest(open=pb.Open(scheduler="minimal")))
epoch = next(responses).epoch

# The first step adds each prompt, with all the blocks that it will ever need, and computes it.
ids, free_blocks, prefill = range(len(prompts)), iter(range(info.kv.device_blocks)), pb.Step()
sampling = pb.Sampling(max_tokens=MAX_TOKENS, stop_token_ids=info.model.eos_token_ids)
for id_ in ids:
    tokens = tokenizer.encode(prompts[id_]).ids
    blocks = itertools.islice(free_blocks, (len(tokens) + MAX_TOKENS) // info.kv.block_size + 1)
    prefill.new_sequences.add(id=id_, token_ids=tokens, block_ids=blocks, sampling=sampling)
    prefill.sequence_ids.append(id_)
    prefill.token_counts.append(len(tokens))
requests.put(pb.RunRequest(epoch=epoch, step=prefill))

# A decode step only names its sequences, and rows of those that have stopped are skipped.
outputs: list[list[int]] = [[] for _ in ids]
stopped = 0
while stopped < len(prompts):
    requests.put(pb.RunRequest(epoch=epoch, step=pb.Step(sequence_ids=ids)))
    response = next(responses)
    if response.HasField("error") or response.result.refused:
        sys.exit(response.error.message or response.result.refused[0].message)
    sampled = iter(response.result.token_ids)
    for output, count in zip(outputs, response.result.token_counts, strict=True):
        output += itertools.islice(sampled, count)
    stopped += len(response.result.stopped)

requests.put(None)  # ending the stream drops its sequences
list(responses)
for output in outputs:
    print(repr(tokenizer.decode(output)))
