"""Targets that have the same name as before, and other files or settings."""

import shutil
from contextlib import ExitStack

import openai
import pytest

from tests.daemon import START_TIMEOUT, free_address, run_daemon, wait_for
from tests.stepring.gateway.support import NAME, TEMPLATE, run_gateway

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_gateway_follows_a_new_template_and_new_dp_groups(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")

    def restart(**changes):
        daemon.kill()
        wait_for(lambda: not api.is_healthy())
        daemon.start(**changes)
        daemon.wait_ready()

    with (
        run_daemon(folder, model_name=NAME, kv_blocks=32, max_model_len=256) as daemon,
        run_gateway([daemon.address]) as api,
    ):
        assert api.chat(HELLO, 8).choices[0].message.content == model.greedy(HELLO, 8)
        (folder / "chat_template.jinja").write_text(TEMPLATE + "Well")
        restart(dp=2)
        expected = model.greedy(HELLO, 8, opening="Well")
        assert expected != model.greedy(HELLO, 8)
        assert api.chat(HELLO, 8).choices[0].message.content == expected
        assert all(group.scheduler for group in daemon.client.status().groups)

        restart(dp=1)
        assert [each.message.content for each in api.chat(HELLO, 8, n=2).choices] == [expected] * 2


def test_a_name_stays_with_one_model_until_no_daemon_lists_it(model):
    settings, later = {"model_name": NAME, "kv_blocks": 300}, free_address()
    with ExitStack() as stack:
        old = stack.enter_context(run_daemon(model.folder, **settings))
        api = stack.enter_context(
            run_gateway([old.address, later], flags=["--wait", 1], wait=False)
        )
        wait_for(api.is_healthy)  # so the old one has the name first
        new = stack.enter_context(
            run_daemon(model.folder, dtype="bfloat16", listen=later, **settings)
        )
        wait_for(lambda: f"{later} is up" in api.log())
        stream = api.complete("go", 4000, stream=True, extra_body={"ignore_eos": True})
        api.complete("to the idle one", 3)
        old.kill()
        with pytest.raises(openai.APIError, match="dtype is bfloat16 on that one and float32"):
            list(stream)
        assert not api.is_healthy()
        assert not new.client.status().groups[0].steps

        old.start(dtype="bfloat16")
        wait_for(api.is_healthy, START_TIMEOUT)
        with api.complete("go", 4000, stream=True, extra_body={"ignore_eos": True}):
            api.complete("to the idle one", 3)
        assert new.client.status().groups[0].steps
