"""A tiny random Qwen3-VL, pictures for it, and what transformers makes of both."""

import asyncio
import base64
import io
import json

import numpy as np
import torch
import transformers  # whose processors import torch_npu, and so must wait for its double
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stepring import AsyncClient, Sampling, Scheduler
from tests.hybrid import MARKS
from tests.near_ties import near_ties
from tests.reference import TOLERANCE

SPECIALS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|im_end|>")
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}" + PLACEHOLDER + "{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TEXT = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,  # so low that a wrong position changes the output
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
VISION = {
    "depth": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0, 1],
}
# A token stands for 32 by 32 pixels, and an image has from 4 to 64.
PREPROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def tiny_qwen3_vl(folder, seed=0, text=(), vision=(), preprocessor=()):
    """The last three have changes to the defaults above."""
    config = transformers.AutoConfig.for_model(
        "qwen3_vl",
        text_config=TEXT | dict(text),
        vision_config=VISION | dict(vision),
        **{f"{name}_token_id": id_ for name, id_ in MARKS.items()},
    )
    model, random = transformers.AutoModelForImageTextToText.from_config(config), torch.Generator()
    random.manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 1.4 / weight[0].numel() ** 0.5, generator=random)
        else:
            is_scale = name.endswith("weight") and weight.mean() > 0.5
            weight.data.normal_(int(is_scale), 0.2, generator=random)
    model.lm_head.weight.data[list(MARKS.values())] = 0  # transformers takes no stray one
    model.save_pretrained(folder)
    return with_processor(folder, **dict(preprocessor))


def with_processor(folder, **changes):
    _write_tokenizer(folder)
    video = PREPROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"}
    del video["image_processor_type"]
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | changes))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def _write_tokenizer(folder):
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{index}" for index in range(len(tokens), 512 - len(SPECIALS))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIALS))
    assert tokenizer.token_to_id("<|image_pad|>") == MARKS["image"]
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')


def picture(seed, width=192, height=160, bands=3):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, bands), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(seed, *size):
    return saved(picture(seed, *size))


def chat(*parts):
    """For OpenAI's API. Each part is a text or a file."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        url = f"data:image/png;base64,{base64.b64encode(each).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return [{"role": "user", "content": [part(each) for each in parts]}]


def scheduled(daemon, work, **options):
    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client, **options) as scheduler:
            return await work(scheduler)

    return asyncio.run(run())


async def check_all(scheduler, questions, count=8, **options):
    jobs = (answer(scheduler, each.prompt, each.files, count, **options) for each in questions)
    outputs = await asyncio.gather(*jobs)
    for question, output in zip(questions, outputs, strict=True):
        question.assert_greedy(output)
    return outputs


def mixed(reference, seed):
    return [
        reference.ask(png(seed), "What is it?"),
        reference.ask("Compare ", png(seed + 1, 256, 256), " and ", png(seed + 2, 70, 130), "."),
        reference.ask("No image."),
        reference.ask(png(seed + 3, 64, 64), png(seed + 3, 64, 64), png(seed, 900, 300)),
    ]


async def answer(scheduler, prompt, files, count=8, **options):
    sampling = Sampling(max_tokens=count)
    outputs = scheduler.generate(prompt, sampling, ignore_eos=True, images=files, **options)
    return [token async for output in outputs for token in output.token_ids]


class Question:
    """A user's message of texts and files. `seen` has pictures to show transformers instead."""

    def __init__(self, reference, *parts, seen=None):
        processor, self.parts = reference.processor, parts
        self.files = [each for each in parts if isinstance(each, bytes)]
        content = [
            {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}
            for each in parts
        ]
        messages = [{"role": "user", "content": content}]
        self.text = processor.apply_chat_template(messages, add_generation_prompt=True)
        self.prompt = processor.tokenizer.encode(self.text, add_special_tokens=False)
        images = seen or [Image.open(io.BytesIO(file)) for file in self.files]
        self.inputs = processor(
            text=self.text, images=images or None, return_tensors="pt", **reference.options
        )
        self.token_ids = self.inputs["input_ids"][0].tolist()
        self._reference = reference

    @torch.no_grad()
    def logits(self, output):
        """Those that each token of the output is drawn from."""
        inputs, more = dict(self.inputs), torch.tensor([output[:-1]], dtype=torch.int64)
        tails = {"input_ids": more, "attention_mask": more * 0 + 1, "mm_token_type_ids": more * 0}
        inputs |= {k: torch.cat([inputs[k], tail], 1) for k, tail in tails.items() if k in inputs}
        return self._reference.model(**inputs, use_cache=False).logits[0, -len(output) :]

    def assert_greedy(self, output):
        logits = self.logits(output)
        gaps = logits.max(dim=1).values - logits[range(len(output)), output]
        assert gaps.max() <= self._reference.tolerance, (output, gaps)
        near_ties.extend(gaps[gaps > 0].tolist())


class ImageReference:
    def __init__(self, folder, tolerance=TOLERANCE, **options):
        """`options` are the processor's."""
        self.tolerance, self.options = tolerance, options
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        ).eval()

    def ask(self, *parts, seen=None):
        return Question(self, *parts, seen=seen)
