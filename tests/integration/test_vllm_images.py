"""Images on the vllm backend, against transformers: by steps, the scheduler and the gateway."""

import asyncio
import io
import json
import os
import shutil
import signal
import struct
import zlib
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
from PIL import Image
from transformers.image_utils import load_image
from vllm.multimodal.image import rgba_to_rgb

from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.scheduler.images import CALLS_PER_GROUP
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smolvlm
from tests.daemon import free_address, prefill, run_daemon, tokens_by_row
from tests.integration.image_support import (
    ImageReference,
    answer,
    chat,
    check_all,
    mixed,
    picture,
    png,
    saved,
    scheduled,
    tiny_qwen3_vl,
)
from tests.integration.vllm_plugin.support import greedy
from tests.integration.vllm_plugin_support import PRIVATE, run_engine
from tests.stepring.gateway.support import run_gateway

# A step is shorter than most images, and the cache holds about two prompts.
SETTINGS = {
    "backend": "vllm",
    "device": "cpu",
    "block_size": 32,
    "kv_blocks": 12,
    "max_step_tokens": 48,
    "max_step_sequences": 8,
    "max_images": 3,
    "swap_gib": 0,
    "model_name": "tiny",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def folder(models):
    return tiny_qwen3_vl(models / "first")


@pytest.fixture(scope="module")
def reference(folder):
    return ImageReference(folder)


@pytest.fixture(scope="module")
def daemon(folder, models):
    own = shutil.copytree(folder, models / "served")
    settings = {"role": "prefill", "listen": free_address(), "weights_dir": models}
    with run_daemon(own, overlap=True, **settings, **SETTINGS) as daemon:
        yield daemon


def placed(daemon, question, id_=1, **fields):
    prepared = daemon.client.prepare_images(question.prompt, question.files)
    for image, file in zip(prepared.images, question.files, strict=True):
        image.file = file
    return pb.NewSequence(id=id_, token_ids=prepared.token_ids, images=prepared.images, **fields)


def test_a_row_may_end_anywhere_in_an_image(daemon, reference):
    question = reference.ask("a", png(1), png(2, 96, 128), "b")
    new = placed(daemon, question, block_ids=[3, 1, 2], sampling=Sampling(logprobs=0))
    assert new.token_ids == question.token_ids
    first, second = new.images
    cuts = [0, first.offset, first.offset + 1, first.offset + 17, second.offset + 5]
    with daemon.client.open() as stream:
        stream.run(pb.Step(new_sequences=[new]))
        for start, end in pairwise([*cuts, len(new.token_ids)]):
            result = stream.run(pb.Step(sequence_ids=[1], token_counts=[end - start]))
    (token,) = result.token_ids
    expected = question.logits([token])[0].log_softmax(0)
    assert token == expected.argmax()
    assert result.logprobs[0].logprob == pytest.approx(float(expected[token]), abs=1e-3)


def test_a_step_may_touch_more_images_than_the_encoder_keeps(daemon, reference):
    """It keeps 64 embeddings, and each pass here reads from three times as many."""
    questions = [reference.ask(png(seed, 256, 256)) for seed in (10, 11, 12)]
    tables = [range(start, start + 3) for start in (0, 3, 6)]
    news = [placed(daemon, each, i, block_ids=tables[i]) for i, each in enumerate(questions)]
    length = len(questions[0].token_ids)
    with daemon.client.open() as stream:
        stream.run(pb.Step(new_sequences=news))
        for start in range(0, length, 16):
            counts = [min(16, length - start)] * 3
            result = stream.run(pb.Step(sequence_ids=range(3), token_counts=counts, iterations=4))
    for question, output in zip(questions, tokens_by_row(result), strict=True):
        question.assert_greedy(output)


def test_mixed_requests_under_preemption(daemon, reference):
    async def work(scheduler):
        await check_all(scheduler, mixed(reference, 20), count=90)
        assert scheduler.counters.preemptions

    scheduled(daemon, work, prefix_caching=False)


def test_a_long_queue_is_prepared_as_it_moves_up(daemon, reference):
    async def work(scheduler):
        (driver,) = scheduler._drivers
        driver.planner.info.limits.image_cache_bytes = 1  # so any prompt fills it
        questions = [reference.ask(png(seed, 64, 64)) for seed in range(200, 212)]
        checking, most = asyncio.create_task(check_all(scheduler, questions, count=1)), 0
        while not checking.done():
            most = max(most, len(driver.planner))
            await asyncio.sleep(0)
        await checking
        assert 0 < most <= CALLS_PER_GROUP

    scheduled(daemon, work)


def test_only_the_same_image_shares_kv(daemon, reference):
    ending = "Describe this one in some detail, please."
    first, second = (reference.ask(png(seed, 256, 256), ending) for seed in (30, 31))
    assert first.token_ids == second.token_ids

    async def work(scheduler):
        outputs = [await check_all(scheduler, [each]) for each in (first, second)]
        assert outputs[0] != outputs[1]
        assert scheduler.counters.prefix_hit_tokens == 0
        assert await check_all(scheduler, [first]) == outputs[0]
        assert scheduler.counters.prefix_hit_tokens == 96
        # Its hit ends within the image.
        await check_all(scheduler, [reference.ask(first.files[0], "Else?")])
        assert scheduler.counters.prefix_hit_tokens == 96 + 64

    scheduled(daemon, work)


def test_files_as_people_save_them(daemon, reference):
    turned = Image.Exif()
    turned[Image.ExifTags.Base.Orientation] = 6
    photo, clear = picture(40, 128, 64), picture(41, 96, 96, bands=4)
    files = [
        saved(photo, "JPEG", exif=turned),
        saved(photo.convert("CMYK"), "JPEG"),
        saved(photo, "JPEG", progressive=True),
        saved(photo.convert("L")),
        saved(photo.convert("1")),
        saved(photo.quantize(16)),
        saved(photo, "WEBP"),
        saved(photo, "BMP"),
        saved(photo, "GIF", save_all=True, append_images=[picture(42, 128, 64)]),
        png(43, 1, 1),
        png(44, 3, 90),
    ]
    opened = [load_image(Image.open(io.BytesIO(file))) for file in files]
    assert opened[0].size == (64, 128)
    questions = [reference.ask(file, seen=[it]) for file, it in zip(files, opened, strict=True)]
    questions.append(reference.ask(saved(clear), seen=[rgba_to_rgb(clear)]))
    scheduled(daemon, lambda scheduler: check_all(scheduler, questions))


def claiming(width, height):
    """A PNG whose header has that size. Decoding it would fail with another message."""
    file = png(0, 8, 8)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_a_bad_image_fails_its_request_alone(daemon, reference):
    good, pids = png(50), daemon.worker_pids
    bad = {
        "image 2 is no PNG, JPEG": [good, b"<svg/>"],
        "image 1 is no PNG, JPEG": [saved(picture(0), "TIFF")],
        "image 1 is no PNG": [b""],
        "image 1 cannot be decoded: .*truncated": [good[: len(good) // 2]],
        "image 1 is refused by the model's processor: .*aspect ratio": [png(0, 1000, 2)],
        "up to image 2 are over max_image_pixels": [claiming(6000, 6000)] * 2,
        "image 1 is over max_image_pixels": [claiming(10**5, 10**5)],
        "are over max_image_bytes": [good + bytes(20 << 20)],
        "4 are over max_images, 3": [good] * 4,
    }
    one = reference.ask(good)

    async def refused(scheduler, words, prompt, files):
        with pytest.raises(StepringError, match=words) as caught:
            await answer(scheduler, prompt, files)
        assert (caught.value.code.name, caught.value.field) == ("INVALID_ARGUMENT", "images")

    async def work(scheduler):
        await asyncio.gather(
            check_all(scheduler, [one], count=40),
            *(refused(scheduler, why, one.prompt * len(it), it) for why, it in bad.items()),
            refused(scheduler, "there are 1, and the prompt has 2 of", one.prompt * 2, [good]),
            refused(scheduler, "there are 2, and the prompt has 1 of", one.prompt, [good] * 2),
        )
        assert len(await answer(scheduler, one.token_ids, [])) == 8  # placeholders, as text

    scheduled(daemon, work)
    assert daemon.worker_pids == pids


def test_a_sequence_that_does_not_match_its_images_is_refused(daemon, reference):
    question = reference.ask(png(60, 64, 64), png(61, 64, 64))
    news = [placed(daemon, question, id_, block_ids=[id_, 6 + id_]) for id_ in range(6)]
    news[1].images[0].length += 1
    news[2].images[0].offset -= 1
    news[3].images[1].offset = news[3].images[0].offset
    news[4].images[1].offset = 2**32 - 1
    news[5].images[1].file = b"text"
    with daemon.client.open() as stream:
        result = stream.run(prefill(*news, iterations=4))
    question.assert_greedy(list(result.token_ids))
    assert [(each.field, each.message.split(": ", 2)[2][:32]) for each in result.refused] == [
        ("images", "image 1 has 5 tokens, and the da"),
        ("images", "the tokens from 6 on are not tho"),
        ("images", "image 2 does not lie within the "),
        ("images", "image 2 does not lie within the "),
        ("images", "image 2 is no PNG, JPEG, WebP, G"),
    ]


def assert_a_stream_moves_with_its_images(api, daemon, question):
    """The job is placed again when the daemon's scheduler dies, as it would be on another."""
    ask = partial(api.chat, chat(*question.parts), 100, extra_body={"ignore_eos": True})
    whole, before = ask(), daemon.client.status().groups[0].sampled_tokens
    stream = ask(stream=True, stream_options={"include_usage": True})
    os.kill(daemon.logged("started the gateways' scheduler")[-1]["pid"], signal.SIGKILL)
    assert 0 < daemon.client.status().groups[0].sampled_tokens - before < 100
    *chunks, last = stream
    text = "".join(each.choices[0].delta.content or "" for each in chunks)
    assert (text, last.usage) == (whole.choices[0].message.content, whole.usage)


def test_the_gateway_and_the_command(daemon, reference, tmp_path):
    question = reference.ask("Look: ", png(70), png(71, 64, 96), " What now?")
    (output,) = scheduled(daemon, lambda scheduler: check_all(scheduler, [question]))
    with run_gateway([daemon.address]) as api:
        reply = api.chat(chat(*question.parts), 8, n=2, extra_body={"ignore_eos": True})
        status, refusal = api.fetch(
            "/v1/chat/completions", {"model": "tiny", "messages": chat(b"no image")}
        )
        assert_a_stream_moves_with_its_images(api, daemon, question)
    text = reference.processor.decode(output, skip_special_tokens=True)
    assert [choice.message.content for choice in reply.choices] == [text] * 2
    assert reply.usage.prompt_tokens == len(question.token_ids)
    assert (status, refusal["error"]["param"]) == (400, "images")
    assert "image 1 is no PNG" in refusal["error"]["message"]

    (file := tmp_path / "a.png").write_bytes(png(72))
    flags = ["--image", file, "--json", "--max-tokens", 8, "--ignore-eos", "--temperature", 0]
    printed = daemon.cli("generate", *flags, "Well?")
    assert printed.returncode == 0, printed.stderr
    reference.ask(png(72), "Well?").assert_greedy(json.loads(printed.stdout)["token_ids"])


@pytest.fixture
def llm(daemon, folder):
    """vLLM's engine on the daemon. Its platform writes variables that no later test may inherit."""
    with (
        patch.dict(os.environ, PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        run_engine(folder, daemon.address, enable_prefix_caching=True) as llm,
    ):
        yield llm


def test_the_plugin_knows_an_image_by_its_content_alone(llm, reference):
    turned = Image.Exif()
    turned[Image.ExifTags.Base.Orientation] = 8
    files = [png(120), png(121), png(120), saved(picture(122), "JPEG", exif=turned)]
    results = []
    for file in files:
        messages = chat(file, "Describe this one in some detail.")
        messages[0]["content"][0]["uuid"] = "the same for all"
        (result,) = llm.chat(messages, greedy(8), use_tqdm=False)
        seen = [load_image(Image.open(io.BytesIO(file)))]
        question = reference.ask(file, "Describe this one in some detail.", seen=seen)
        assert result.prompt_token_ids == question.token_ids
        question.assert_greedy(list(result.outputs[0].token_ids))
        results.append(result)
    assert [each.num_cached_tokens for each in results] == [0, 0, 64, 0]

    text = reference.ask(files[0]).text
    uuid_alone = {"multi_modal_data": {"image": [None]}, "multi_modal_uuids": {"image": ["a"]}}
    for words, messages, options in (
        ("image 2 is no PNG", chat(files[0], b"text"), {}),
        ("image 1 cannot be decoded", chat(files[0][:999]), {}),
        ("over max_image_pixels", chat(claiming(9000, 9000)), {}),
        ("aspect ratio", chat(png(0, 1000, 2)), {}),
        ("placeholders", chat("<|image_pad|>", files[0]), {}),
        ("4 are over max_images, 3", chat(*files), {}),
        ("the daemon's to set", chat(files[0]), {"mm_processor_kwargs": {"do_normalize": False}}),
    ):
        with pytest.raises(ValueError, match=words):
            llm.chat(messages, greedy(8), use_tqdm=False, **options)
    with pytest.raises(ValueError, match="a uuid alone"):
        llm.generate({"prompt": text} | uuid_alone, greedy(8), use_tqdm=False)


def test_the_plugin_sends_the_images_again_after_a_kill(llm, daemon, reference):
    questions, engine = mixed(reference, 130), llm.llm_engine
    prompts = [{"prompt": each.text} for each in questions]
    for prompt, question in zip(prompts, questions, strict=True):
        if images := [Image.open(io.BytesIO(file)) for file in question.files]:
            prompt["multi_modal_data"] = {"image": images}
    llm.enqueue(prompts, greedy(90), use_tqdm=False)
    (pid,), start = daemon.worker_pids, daemon.client.status().groups[0].steps
    while daemon.client.status().groups[0].steps < start + 4:
        engine.step()
    os.kill(pid, signal.SIGKILL)
    outputs = llm.wait_for_completion(use_tqdm=False)
    for question, result in zip(questions, outputs, strict=True):
        assert len(result.outputs[0].token_ids) == 90
        question.assert_greedy(list(result.outputs[0].token_ids))
    assert daemon.worker_pids != [pid]


def test_tp_2_decodes_from_a_prefill_and_by_itself(daemon, folder, reference):
    async def work(decode):
        async with AsyncClient(daemon.address) as client, Scheduler(client) as source:
            await check_all(decode, mixed(reference, 80)[:2], prefill=source)
            assert (decode.counters.pulls, decode.counters.pull_fallbacks) == (2, 0)

            first, second = (reference.ask(png(seed)) for seed in (84, 85))
            handover = await source.prefill(first.prompt, images=first.files)
            with pytest.raises(StepringError, match="made for another prompt"):
                await answer(decode, second.prompt, second.files, handover=handover)
        await check_all(decode, mixed(reference, 90))

    with run_daemon(folder, tp=2, role="decode", **SETTINGS) as other:
        other.client.link(daemon.address)
        other.client.wait_linked(daemon.address, 30)
        scheduled(other, work)


def test_a_worker_is_killed_after_the_processors_files_have_changed(daemon, models, reference):
    async def work(scheduler):
        checking = asyncio.create_task(check_all(scheduler, mixed(reference, 100), count=40))
        while scheduler.counters.steps < 4 and not checking.done():  # noqa: ASYNC110
            await asyncio.sleep(0)
        os.kill(pid, signal.SIGKILL)
        await checking
        assert scheduler.counters.reclaims

    (pid,), file = daemon.worker_pids, models / "served/preprocessor_config.json"
    before = file.read_text()
    file.write_text(json.dumps(json.loads(before) | {"image_mean": [0.1] * 3}))
    try:
        scheduled(daemon, work)
    finally:
        file.write_text(before)


def test_new_weights_encode_an_image_again(daemon, models, reference):
    scheduled(daemon, lambda scheduler: check_all(scheduler, [reference.ask(png(110))]))
    other = tiny_qwen3_vl(models / "second", seed=1)
    changed = shutil.copytree(other, models / "third") / "preprocessor_config.json"
    changed.write_text(json.dumps(json.loads(changed.read_text()) | {"image_std": [1] * 3}))
    with pytest.raises(StepringError, match=r"preprocessor_config\.json"):
        daemon.client.update_weights("third")
    daemon.client.update_weights("second")
    try:
        question = ImageReference(other).ask(png(110))
        scheduled(daemon, lambda scheduler: check_all(scheduler, [question]))
    finally:
        daemon.client.update_weights("first")


def test_two_stages(folder, reference):
    with run_daemon(folder, pp=2, **SETTINGS) as daemon:
        scheduled(daemon, lambda scheduler: check_all(scheduler, mixed(reference, 140)))


def test_smolvlm_names_a_colour():
    one_tile = {"do_image_splitting": False}
    reference = ImageReference(smolvlm(), **one_tile)
    question = reference.ask(saved(Image.new("RGB", (300, 200), "red")), "What colour is this?")
    settings = SETTINGS | {"backend_options": {"mm_processor_kwargs": one_tile}}
    del settings["max_images"]
    with run_daemon(smolvlm(), max_model_len=256, **settings) as daemon:
        (output,) = scheduled(daemon, lambda scheduler: check_all(scheduler, [question]))
    assert "red" in reference.processor.decode(output).lower()
