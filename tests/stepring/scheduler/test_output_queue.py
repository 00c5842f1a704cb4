import asyncio

from stepring import Output, StepringError
from stepring.scheduler.output_queue import JOINED_TOKENS, UNJOINED_OUTPUTS, OutputQueue
from stepring.v1 import executor_pb2 as pb


def test_a_reader_that_is_behind_gets_every_token_in_fewer_outputs():
    queue, count = OutputQueue(), UNJOINED_OUTPUTS + 10 * JOINED_TOKENS
    error = StepringError.from_proto(pb.Error(code=pb.CODE_INVALID_ARGUMENT))
    for token in range(count):
        queue.put(
            Output([token], [pb.Logprobs(rank=token)], "stop" if token == count - 1 else None)
        )
    queue.put(error)

    async def read():
        return [await queue.get() for _ in range(UNJOINED_OUTPUTS + 11)]

    *outputs, last = asyncio.run(asyncio.wait_for(read(), 60))
    assert [token for each in outputs for token in each.token_ids] == list(range(count))
    assert [entry.rank for each in outputs for entry in each.logprobs] == list(range(count))
    assert [each.finish_reason for each in outputs[-2:]] == [None, "stop"]
    assert last is error
