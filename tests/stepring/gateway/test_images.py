"""What the gateway makes of image parts. tests/integration/test_vllm_images.py serves them."""

import base64
import json
import socket

import pytest

from stepring import StepringError
from stepring.chat_template import ChatTemplates
from stepring.gateway.protocol import ChatCompletionRequest
from stepring.gateway.tokenizing import TokenizeRequest
from stepring.v1 import executor_pb2 as pb

FILE = bytes(range(256))
TEXT = base64.b64encode(FILE).decode()


def parse(*parts, shape=ChatCompletionRequest):
    body = {"model": "m", "messages": [{"role": "user", "content": parts}]}
    return shape.parse(json.dumps(body).encode())


def image(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{TEXT}",
        f"DATA:image/jpeg;name=a.jpg;BASE64,{TEXT.rstrip('=')}",
        f"data:;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        "data:image/png;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
    ],
    ids=["plain", "unpadded", "url-safe", "in lines"],
)
def test_data_urls_as_clients_write_them(url):
    asked = parse({"type": "text", "text": "a"}, image(url, detail="low") | {"uuid": "1"})
    assert asked.images == (FILE,)
    content = asked.messages[0].for_template()["content"]
    assert content == [{"type": "text", "text": "a"}, {"type": "image"}]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("file:///a.png", "fetches nothing"),
        (5, "fetches nothing"),
        ("data:image/png,abc", "must be in base64"),
        ("data:image/png;base64,ab!é", "damaged"),
        ("data:image/png;base64,abcde", "damaged"),
        ("data:image/png;base64," + "A" * (28 << 20), "over max_image_bytes"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_other_urls_are_refused(url, words):
    with pytest.raises(StepringError, match=words) as caught:
        parse(image(url))
    assert caught.value.field == "messages.0.content.0.image_url.url"


def test_nothing_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(StepringError, match="fetches nothing"):
            parse(image(f"http://127.0.0.1:{server.getsockname()[1]}/a.png"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_tokenize_gives_no_count_that_leaves_images_out():
    with pytest.raises(StepringError, match="images have no tokens here"):
        parse(image(f"data:;base64,{TEXT}"), shape=TokenizeRequest)


def test_a_template_that_takes_only_parts_is_given_them():
    source = (
        "{% for m in messages %}{% for part in m.content %}{% if part.type == 'image' %}<image>"
        "{% else %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}"
    )
    messages = [{"role": "user", "content": each} for each in ("Hi", [{"type": "image"}])]
    assert ChatTemplates(pb.Tokenizer(chat_template=source)).render(messages, {}) == "Hi;<image>;"
