"""Seeded requests, and which of them leave no room for another answer."""

from dataclasses import dataclass, field
from functools import cache

import torch
from safetensors.numpy import load_file, save_file
from tokenizers import pre_tokenizers

from stepring import Sampling
from tests.chaos.errors import Broken
from tests.checkpoints import tiny_checkpoint
from tests.reference import TOLERANCE, Reference
from tests.workers.sampling.support import sample, sequence

VOCABULARY = 512
EOS = VOCABULARY - 1
WEIGHTS = "a", "b"
PENALTIES = (
    {},
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": 0.4},
)
DRAWING = "temperature", "seed", *(name for each in PENALTIES for name in each)
# A grammar's output is these in turn, several times, so a resumed one must know its place.
CYCLE = "abcd", "abcd", "0123456789"
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: dict
    cycles: int = 0  # of its grammar
    expected: dict[str, Answer] = field(default_factory=dict)  # undisturbed, by the weights' name


@cache
def reference_for(model):
    return Reference(model)


def write_models(folder, family):
    """Two that differ only in their weights, and in every tensor of those."""
    for name in WEIGHTS:
        tiny_checkpoint(folder / name, family, eos_token_id=EOS)
    file = folder / WEIGHTS[1] / "model.safetensors"
    reversed_rows = {name: tensor[::-1].copy() for name, tensor in load_file(file).items()}
    save_file(reversed_rows, file, metadata={"format": "pt"})
    for name in WEIGHTS:
        reference_for(folder / name)  # once, for all the layouts' processes


def make_requests(random, count, block_size, over_http):
    """Greedy and sampled, under each penalty and constraint. Some stop early. Many share a prefix.

    vLLM's completions route takes no bad words, and streams no prompt logprobs.
    """

    def tokens(length):
        return [random.randrange(EOS) for _ in range(length)]

    prefixes, requests = [[], tokens(block_size + 3), tokens(3 * block_size + 2)], []
    for index in range(count):
        sampling = {"max_tokens": random.randint(8, 20), **PENALTIES[index % len(PENALTIES)]}
        # With overlap, the row behind a stop token has been launched by the time that it is known.
        sampling["stop_token_ids"] = tokens(random.choice([0, 0, 20]))
        if index % 2:
            sampling |= {"temperature": random.uniform(0.6, 1.4), "seed": random.getrandbits(63)}
        request = Request(random.choice(prefixes) + tokens(random.randint(1, 20)), sampling)
        match index % 5:
            case 0:
                request.cycles = random.randint(2, 6)
                regex = "".join(f"[{each}]" for each in CYCLE)
                sampling["grammar"] = {"regex": f"({regex}){{{request.cycles}}}"}
                sampling |= {"stop_token_ids": [EOS], "max_tokens": 20}
            case 1:  # it repeats itself and its prompt, so drafts are both accepted and rejected
                few = sampling["allowed_token_ids"] = random.sample(range(EOS), 2)
                sampling |= {"stop_token_ids": [], "max_tokens": 24, "logit_bias": {few[0]: 4.0}}
                request.prompt += [few[0]] * 16
            case 2:
                likely = random.sample(range(EOS), 4)
                sampling["logit_bias"] = dict.fromkeys(likely, 12.0)
                sampling |= {"stop_token_ids": likely[:1], "min_tokens": 8}
                if not over_http:
                    sampling["bad_words"] = [{"token_ids": [each, each]} for each in likely]
            case 3 if not over_http:
                sampling["prompt_logprobs"] = 0
        requests.append(request)
    return requests


def make_growing_requests(random, block_size):
    """Each starts in one block and ends in three or more, so that a crowd of them is preempted."""
    prompts = (random.choices(range(EOS), k=block_size - 2) for _ in range(3))
    return [Request(each, {"max_tokens": 40, "stop_token_ids": []}) for each in prompts]


def has_near_tie(request, answer, reference):
    """Whether rounding could change a token. Raises if one is not transformers' choice at all."""
    start, token_ids = len(request.prompt), request.prompt + answer.tokens
    logits = reference.logits(token_ids[:-1])
    if "prompt_logprobs" in request.sampling:
        logprobs = logits[: start - 1].log_softmax(1)[range(start - 1), request.prompt[1:]]
        if not are_close(logprobs.tolist(), answer.prompt_logprobs):
            raise Broken(f"the undisturbed prompt logprobs differ from transformers': {request}")
    outputs = [answer.tokens[:end] for end in range(len(answer.tokens))]
    logits = logits[start - 1 :] + torch.stack([_rules(request, each) for each in outputs])
    drawing = {name: value for name, value in request.sampling.items() if name in DRAWING}
    sequences = [sequence(request.prompt + each, 0, start, **drawing) for each in outputs]
    nudge = TOLERANCE * torch.nn.functional.one_hot(torch.tensor(answer.tokens), VOCABULARY)
    if sample(logits + nudge, sequences).token_ids != answer.tokens:
        raise Broken(f"the undisturbed run differs from transformers: {request}")
    return sample(logits - nudge, sequences).token_ids != answer.tokens


def are_close(ours, theirs):
    return len(ours) == len(theirs) and all(
        abs(one - other) < TOLERANCE for one, other in zip(ours, theirs, strict=True)
    )


def _rules(request, output):
    """What the constraints add to the logits after this output, worked out without stepring."""
    sampling, added = Sampling(**request.sampling), torch.zeros(VOCABULARY)
    allowed = list(sampling.allowed_token_ids)
    if request.cycles:
        is_complete = len(output) == request.cycles * len(CYCLE)
        allowed = [EOS] if is_complete else list(map(BYTES.index, CYCLE[len(output) % len(CYCLE)]))
    if allowed:
        added[:], added[allowed] = -torch.inf, 0
    for token, bias in sampling.logit_bias.items():
        added[token] += bias
    if len(output) < sampling.min_tokens:
        added[list(sampling.stop_token_ids)] = -torch.inf
    for first, last in (word.token_ids for word in sampling.bad_words):
        if output[-1:] == [first]:
            added[last] = -torch.inf
    return added
