"""Daemons go from the real 0.1.0 to this release and back, under a gateway that is streaming."""

import subprocess
import sys
from contextlib import ExitStack

import openai
import pytest

from tests.daemon import ROOT
from tests.rolling.deployment import Deployment
from tests.rolling.streams import requests, streaming
from tests.stepring.gateway.support import Model

RELEASE = "2d3daf8"
TOKENS = 150


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], timeout=60).returncode:
        pytest.skip("this clone lacks the release's commit")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE], timeout=60)
    subprocess.run(["tar", "-x", "--exclude=tests"], input=archive, cwd=folder, check=True)
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, check=True, timeout=240)
    return folder


def test_no_stream_fails_or_changes_in_an_upgrade_and_a_rollback(old, tmp_path):
    model, asked = Model(tmp_path), requests(8, TOKENS)
    biased = {"logit_bias": {"300": 100}}
    with ExitStack() as stack:
        deployment = Deployment(stack, model.folder, [old, old])
        (api,) = deployment.gateways
        assert not deployment.daemons[0].client.info().model.identity_parts
        with pytest.raises(openai.BadRequestError, match="which has no logit_bias"):
            api.complete("a", 2, **biased)
        with streaming(deployment.addresses, asked) as undisturbed:
            pass
        assert undisturbed.texts[0] == [model.greedy(asked[0]["prompt"], TOKENS)]

        with streaming(deployment.addresses, asked) as outcome:
            deployment.restart_daemon(0)
            for _ in range(4):  # the old one would ignore it
                assert api.complete("a", 2, **biased).choices[0].text == " w300 w300"
            deployment.restart_daemon(1)  # its streams can go only from old to new
            deployment.restart_daemon(0, old)
            deployment.restart_daemon(1)  # and these only from new to old
        assert (outcome.failures, outcome.changed(undisturbed)) == ([], 0)
        assert "stays with the model" not in api.log()
