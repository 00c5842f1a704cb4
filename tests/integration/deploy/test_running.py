"""The units and the manifests start what they say, and it serves."""

import os

import kubernetes_validate
import pytest
from tokenizers import Tokenizer

from tests.integration.deploy import cluster, units
from tests.integration.deploy.support import COMPLETION, on_own_machine
from tests.reference import Reference

FILES = sorted(each.name for each in cluster.MANIFESTS.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")
def test_only_the_group_reaches_the_units(tiny_llama):
    on_own_machine(units.only_the_group_gets_in, tiny_llama, as_root=True)


@pytest.mark.parametrize("name", FILES)
def test_a_manifest_fits_kubernetes_schemas(name):
    objects = cluster.read(name)
    for each in objects:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    objects[0]["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(objects[0], kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("name", FILES)
def test_a_pods_grace_period_outlasts_its_drain(name):
    pod = cluster.read(name)[0]["spec"]["template"]["spec"]
    drain = [each for each in pod["containers"][0]["args"] if each.startswith("--drain-")]
    assert drain
    assert pod["terminationGracePeriodSeconds"] > 5 + sum(int(x.partition("=")[2]) for x in drain)


@pytest.mark.parametrize("scenario", [cluster.serve_on_one_node, cluster.serve_on_two_nodes])
def test_the_pods_pass_their_probes_serve_and_end_on_sigterm(scenario, tiny_llama, tmp_path):
    on_own_machine(scenario, tiny_llama, tmp_path)
    reference, tokens = Reference(tiny_llama), list(COMPLETION["prompt"])
    tokenizer = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    prompt = tokenizer.decode(tokens)
    for _ in range(COMPLETION["max_tokens"]):
        tokens.append(int(reference.logits(tokens)[-1].argmax()))
    assert prompt + (tmp_path / "text").read_bytes().decode() == tokenizer.decode(tokens)
