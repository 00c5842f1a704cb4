"""What the planner does for images. tests/integration/test_vllm_images.py serves them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from stepring._shared.image_limits import MAX_IMAGE_BYTES
from stepring.channel import MAX_MESSAGE_BYTES
from stepring.scheduler.planner import Planner
from stepring.scheduler.request import PromptImage, make_request
from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill
from tests.stepring.scheduler.support import BLOCK_SIZE, make_info, make_runner

BLOCKS = 5
digests_by_offset = st.dictionaries(st.integers(0, 11), st.sampled_from([b"a" * 32, b"b" * 32]))


def hashes(digests, *stages):
    images = tuple(PromptImage(b"", digests[offset], offset, 1) for offset in sorted(digests))
    prompt = [0] * BLOCKS * BLOCK_SIZE
    request = make_request(1, prompt, (), pb.Sampling(), make_info(8), print, images=images)
    for blocks in (*stages, BLOCKS):
        request.extend_block_hashes(blocks, BLOCK_SIZE)
    return request.block_hashes


@settings(derandomize=True, deadline=None)
@given(digests_by_offset, digests_by_offset, st.integers(0, BLOCKS))
def test_blocks_are_shared_just_while_the_images_are_the_same(ours, changes, stage):
    theirs = ours | changes
    differences = [offset for offset in theirs if ours.get(offset) != theirs[offset]]
    shared = min((offset // BLOCK_SIZE for offset in differences), default=BLOCKS)
    same = [a == b for a, b in zip(hashes(ours), hashes(theirs, stage), strict=True)]
    assert same == [True] * shared + [False] * (BLOCKS - shared)


def test_the_largest_images_are_sent_in_steps_that_fit_a_message():
    planner, images = Planner(make_info(12)), (PromptImage(bytes(MAX_IMAGE_BYTES), b"a", 0, 1),)
    ids = [planner.add([0, 1], pb.Sampling(max_tokens=9), print, images=images) for _ in range(4)]
    for _ in ("at first", "after a fault"):
        steps = [each for _ in ids for each in planner.plan()]
        assert [new.id for step in steps for new in step.new_sequences if new.images] == ids
        assert max(step.ByteSize() for step in steps) < MAX_MESSAGE_BYTES
        planner.interrupt()
        planner.reclaim(pb.KeptKv(device_tokens=[0] * 12))


def test_a_backend_without_images_refuses_that_sequence_alone():
    news = [pb.NewSequence(id=id_, token_ids=[0, 1], block_ids=[id_]) for id_ in (0, 1)]
    news[0].images.add(file=b"file", length=1)
    result = make_runner(make_info(8)).run(pb.RunRequest(step=prefill(*news))).result
    assert result.token_counts == [0, 1]
    assert "sequence 0: images: this daemon takes none" in result.refused[0].message
