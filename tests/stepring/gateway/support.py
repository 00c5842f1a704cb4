"""A gateway process, and a model whose answers can be checked against transformers."""

import json
import signal
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
from safetensors.numpy import load_file, save_file
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.checkpoints import tiny_checkpoint
from tests.daemon import COMMAND, START_TIMEOUT, environment, free_address, popen, wait_for
from tests.reference import Reference

NAME = "tiny"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)


class Model:
    """Half of its tokens are single bytes, so its text is full of split and broken characters."""

    def __init__(self, folder):
        self.folder = tiny_checkpoint(folder, "llama", max_position_embeddings=4096)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
        self.reference = Reference(folder)
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), chat_template=TEMPLATE
        )
        vocab = self.tokenizer.get_vocab()
        self._ids = {f" w{id_}": id_ for id_ in range(256, 512)} | {
            chr(byte) if byte < 128 else f"bytes:\\x{byte:02x}": vocab[letter]
            for byte, letter in bytes_to_unicode().items()
        }

    def with_other_weights(self, folder):
        other = Model(folder)
        tensors = load_file(self.folder / "model.safetensors")
        reversed_ = {name: tensor[::-1].copy() for name, tensor in tensors.items()}
        save_file(reversed_, folder / "new", metadata={"format": "pt"})
        (folder / "new").rename(folder / "model.safetensors")
        other.reference = Reference(folder)
        return other

    def encode(self, prompt, **variables):
        if not isinstance(prompt, str):
            prompt = self.tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True, **variables
            )
        return self.tokenizer.encode(prompt)

    def greedy(self, prompt, count, **variables):
        return self.tokenizer.decode(self.reference.greedy(self.encode(prompt, **variables), count))

    def ids(self, tokens):
        """Of tokens as logprobs spell them."""
        return [self._ids[token] for token in tokens]

    def assert_whole(self, prompt, chunks, count):
        """The chunks of a greedy completion with logprobs."""
        choices = [chunk.choices[0] for chunk in chunks]
        ids = self.ids(token for choice in choices for token in choice.logprobs.tokens)
        assert (len(ids), choices[-1].finish_reason) == (count, "length")
        self.reference.assert_greedy(self.encode(prompt), ids)
        assert "".join(choice.text for choice in choices) == self.tokenizer.decode(ids)


class Api:
    def __init__(self, address, key="unused", model=NAME):
        self.model = model
        self.address = address
        self.key = key
        options = {"base_url": f"http://{address}/v1", "api_key": key, "max_retries": 0}
        self.openai = openai.OpenAI(
            **options, timeout=120, http_client=openai.DefaultHttpxClient(trust_env=False)
        )

    def complete(self, prompt, max_tokens, **options):
        options = {"model": self.model, "temperature": 0} | options
        return self.openai.completions.create(prompt=prompt, max_tokens=max_tokens, **options)

    def chat(self, messages, max_tokens, **options):
        options = {
            "model": self.model,
            "temperature": 0,
            "max_completion_tokens": max_tokens,
        } | options
        return self.openai.chat.completions.create(messages=messages, **options)

    def fetch(self, path, body=None):
        """The status and the parsed answer, with no client library between."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"}
        request = urllib.request.Request(f"http://{self.address}{path}", data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def is_healthy(self):
        with suppress(OSError, ValueError):
            return self.fetch("/health")[0] == 200

    @property
    def requests(self):
        return self.fetch("/health")[1]["requests"]


@contextmanager
def run_gateway(targets, prefills=(), flags=(), key=None, wait=True, exit_code=0):
    """The `Api` that it gives also has the gateway's `process`, and `log` to call."""
    api = Api(free_address(), key or "unused")
    command = [*COMMAND, "gateway", "--listen", api.address, *map(str, flags)]
    command += [f"--target={each}" for each in targets] + [f"--prefill={each}" for each in prefills]
    env = environment(**{"STEPRING_API_KEY": key} if key else {})
    with tempfile.NamedTemporaryFile() as log, api.openai:
        api.process = popen(command, env=env, stderr=log)
        api.log = Path(log.name).read_text

        def is_ready():
            assert api.process.poll() is None, api.log()
            up = [f"{each} is up" for each in (*targets, *prefills) if wait]
            return all(line in api.log() for line in ["listening on", *up])

        try:
            wait_for(is_ready, START_TIMEOUT)
            yield api
            api.openai.close()  # or the gateway would wait a second for its next request
            api.process.send_signal(signal.SIGTERM)
            assert api.process.wait(60) == exit_code
            assert "Traceback" not in api.log()
        finally:
            api.process.kill()
            api.process.wait(15)
            print(api.log()[-8000:])  # pytest shows it if the test failed


def assert_gives_reference_text(api, model):
    """From both endpoints, whole and streamed."""
    prompt, messages = "Grüße, 世界", [{"role": "user", "content": "Why? 🙂" * 4}]
    text, answer = model.greedy(prompt, 60), model.greedy(messages, 60)
    assert api.complete(prompt, 60).choices[0].text == text
    assert "".join(each.choices[0].text for each in api.complete(prompt, 60, stream=True)) == text
    assert api.chat(messages, 60).choices[0].message.content == answer
    chunks = api.chat(messages, 60, stream=True)
    assert "".join(each.choices[0].delta.content for each in chunks) == answer
