import json
import subprocess
import sys
from pathlib import Path

import pytest

from stepring import TextCodec
from tests.daemon import COMMAND, EXEC, ROOT, cli, environment
from tests.reference import Reference


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return Reference(tiny_llama)


@pytest.fixture(scope="module")
def codec(daemon):
    return TextCodec(daemon.client.tokenizer())


def test_generate_streams_the_references_text(daemon, codec, reference):
    expected = codec.decode(reference.greedy(codec.encode("Grüße"), 40))
    output = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "executor",
            "generate",
            "--target",
            daemon.address,
            "Grüße",
            "--max-tokens=40",
        ],
        timeout=60,
    )
    assert output.decode() == expected + "\n"


def test_generate_answers_each_line_in_order_and_fails_a_bad_one_alone(
    daemon, codec, reference, tmp_path
):
    lines = [{"prompt": "a\u2028b" * 30}, {"prompt_token_ids": [512]}, {"prompt_token_ids": [3, 4]}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "in.jsonl").write_text(text, encoding="utf-8-sig")
    done = daemon.cli("generate", "--input", tmp_path / "in.jsonl", "--max-tokens", 5, "--json")
    first, second, third = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1
    assert "line 3: token 512 is outside the vocabulary" in done.stderr
    assert second["finish_reason"] == "error"
    for answer, prompt in ((first, codec.encode(lines[0]["prompt"])), (third, [3, 4])):
        tokens = reference.greedy(prompt, 5)
        assert answer == {
            "token_ids": tokens,
            "text": codec.decode(tokens),
            "finish_reason": "length",
        }


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('{"prompt": "a"}\nHello', "line 2: Invalid JSON"),
        ('{"text": "a"}', 'line 1: give one of "prompt"'),
        ('{"prompt_token_ids": [1.5]}', "line 1: prompt_token_ids"),
        ("\n", "has no prompts"),
    ],
)
def test_generate_names_the_line_that_it_cannot_read(daemon, content, text):
    done = daemon.cli("generate", "--input", "-", input=content)
    assert (done.returncode, done.stdout) == (1, "")
    assert text in done.stderr


def test_generate_repeats_itself_only_with_a_seed(daemon):
    def sampled(*flags):
        lines = '{"prompt": "a"}\n' * 2
        done = daemon.cli("generate", "--input=-", "--json", "--temperature=1", *flags, input=lines)
        assert done.returncode == 0
        return done.stdout.splitlines()

    assert len({*sampled("--seed=1"), *sampled("--seed=1")}) == 1
    assert len(set(sampled())) == 2


def test_status_as_json_and_as_a_table(daemon):
    status = json.loads(daemon.cli("status", "--json").stdout)
    [pid], [worker] = daemon.worker_pids, status["workers"]
    assert (status["state"], status["epoch"]) == ("ready", daemon.client.status().epoch)
    assert (worker["rank"], worker["pid"], worker["state"]) == (0, pid, "ready")
    assert daemon.cli("status").stdout.splitlines()[-1].split()[:3] == ["0", str(pid), "ready"]


@pytest.mark.parametrize(
    "command", [["health"], ["health", "--wait=0.2"], ["status"], ["generate", "a"]]
)
def test_an_unreachable_daemon_is_one_line_and_exit_1(tmp_path, command):
    done = cli(*command, "--target", "unix:/no/such/socket")
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "unix:/no/such/socket" in line


@pytest.mark.parametrize("command", [["health"], ["generate", "a", "--max-tokens=1"]])
def test_client_commands_import_neither_torch_nor_transformers(daemon, command):
    done = daemon.cli(*command, env={"PYTHONPROFILEIMPORTTIME": "1"}, command=EXEC)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "grpc" in imported
    assert not imported & {"torch", "transformers"}


def test_the_example_scheduler(daemon, codec, reference):
    prompts = ["The capital of France is", "1, 2,"]
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/minimal_scheduler.py", daemon.address, *prompts],
        text=True,
        timeout=60,
    )
    expected = [repr(codec.decode(reference.greedy(codec.encode(each), 16))) for each in prompts]
    assert output.splitlines() == expected


def test_output_that_cannot_be_written_is_one_line_and_exit_1(daemon):
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, "generate", "--target", daemon.address, "a"]
        pipes = {"stdout": full, "stderr": subprocess.PIPE, "text": True}
        done = subprocess.run(command, env=environment(), timeout=60, **pipes)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space left on device" in done.stderr
    ascii_only = {"env": {"PYTHONIOENCODING": "ascii"}, "command": EXEC}
    assert daemon.cli("generate", "Grüße", **ascii_only).returncode == 0
