"""The tokenizer as transformers builds it, in a form that clients can run without transformers."""

import re
from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from stepring.v1.executor_pb2 import Tokenizer
from stepring.v1.worker_pb2 import Resolve
from workers.resolver.files import CONFIG, TOKENIZER, VOCABULARIES, Files, read

# A class that has its own of any of these does more than its tokenizer.json says.
METHODS = (
    "__call__",
    "encode",
    "_encode_plus",
    "_switch_to_input_mode",
    "decode",
    "_decode",
    "clean_up_tokenization",
    "apply_chat_template",
    "get_chat_template",
)
NEEDS_MORE = re.compile(r"trust_remote_code|pip install|(sentencepiece|tiktoken) installed")
CLEANED = "<cleaned up>"
REMOTE_PACKAGE = "transformers_modules."


class NoTokenizerError(Exception):
    """Nothing is damaged, so schedulers that bring their own token ids can be served."""


def load(files: Files, config: PreTrainedConfig, call: Resolve) -> Any:
    absent = NoTokenizerError(f"the model in {files.given} has no tokenizer's files")
    if not files.named(*TOKENIZER):
        raise absent
    config.name_or_path = call.name  # it knows some hub models that name the wrong class
    with files.explaining("the tokenizer", *TOKENIZER):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                files.folder, config=config, trust_remote_code=call.trust_remote_code
            )
        except (ImportError, ValueError) as error:
            if not NEEDS_MORE.search(why := " ".join(str(error).split())):
                raise
            absent = NoTokenizerError(f"transformers cannot load the model's tokenizer: {why}")
        else:
            # Without its vocabulary a class makes up one that has only special tokens.
            names = _vocabulary_names(tokenizer)
            if not names or files.named(*VOCABULARIES) or _present(files, names):
                return tokenizer
    raise absent


def describe(tokenizer: Any, files: Files) -> Tokenizer:
    with files.explaining("the tokenizer", *TOKENIZER):
        message = _as_data(tokenizer, files)
        if message and _is_plain(tokenizer):
            return message
        # For clients that know only tokenizer_json.
        if not message and "tokenizer.json" in files.contents:
            with suppress(Exception):
                message = _as_data(TokenizersBackend.from_pretrained(files.folder), files)
        message = message or Tokenizer()
        message.chat_template = message.chat_template or _templates(tokenizer, files)[0]
        message.clean_up_spaces = _cleans_up(tokenizer)
        message.remote_code = type(tokenizer).__module__.startswith(REMOTE_PACKAGE)
        names = _present(files, _vocabulary_names(tokenizer))
        if message.remote_code:
            names += [path.name for path in files.folder.glob("*.py")]
        message.files.update({name: read(files.folder / name) for name in names})
        message.files.update({n: files.contents[n] for n in files.named(CONFIG, *TOKENIZER)})
        return message


def length_limit(tokenizer: Any) -> int:
    """0 if it has none, which transformers spells as a huge number."""
    length = getattr(tokenizer, "model_max_length", 0)
    return int(length) if isinstance(length, int | float) and 0 < length < 2**31 else 0


def _is_plain(tokenizer: Any) -> bool:
    return not getattr(tokenizer, "sanitize_control_tokens", False) and all(
        getattr(type(tokenizer), name, None) is getattr(TokenizersBackend, name, None)
        for name in METHODS
    )


def _as_data(tokenizer: Any, files: Files) -> Tokenizer | None:
    if not isinstance(tokenizer, TokenizersBackend):
        return None
    backend = tokenizer.backend_tokenizer
    # Some files keep these from training. transformers turns them off at each call.
    backend.no_truncation()
    backend.no_padding()
    try:
        serialized = backend.to_str()
    except Exception:  # a part of it is written in Python; the library raises nothing more specific
        return None
    default, named = _templates(tokenizer, files)
    return Tokenizer(
        tokenizer_json=serialized,
        chat_template=default,
        chat_templates=named,
        special_tokens={k: v for k, v in tokenizer.special_tokens_map.items() if type(v) is str},
        split_special_tokens=bool(tokenizer.split_special_tokens),
        clean_up_spaces=_cleans_up(tokenizer),
        aliases_reasoning=_aliases_reasoning(),
    )


def _templates(tokenizer: Any, files: Files) -> tuple[str, dict[str, str]]:
    """The default, and the others by name."""
    found = getattr(tokenizer, "chat_template", None)
    if not found and "chat_template.json" in files.contents:
        # A model that also takes images may keep its template with its processor.
        from transformers.processing_utils import ProcessorMixin

        parts = ProcessorMixin.get_processor_dict(files.folder)
        found = next(filter(None, (part.get("chat_template") for part in parts)), None)
    named = dict(found) if isinstance(found, dict) else {"default": found or ""}
    return named.pop("default", ""), named


def _cleans_up(tokenizer: Any) -> bool:
    """In the usual way. Releases differ on when the setting holds, so this watches a call."""
    usual = TokenizersBackend.clean_up_tokenization
    if getattr(type(tokenizer), usual.__name__, None) is not usual:
        return False
    tokenizer.clean_up_tokenization = lambda _: CLEANED
    text = tokenizer.decode(tokenizer.encode("a"))
    del tokenizer.clean_up_tokenization
    return CLEANED in text


def _aliases_reasoning() -> bool:
    chat = [{"role": "assistant", "content": "", "thinking": "yes"}]
    rendered = render_jinja_template([chat], chat_template="{{ messages[0].reasoning_content }}")
    return "yes" in rendered[0]


def _vocabulary_names(tokenizer: Any) -> list[str]:
    return [name for name in getattr(tokenizer, "vocab_files_names", {}).values() if name]


def _present(files: Files, names: list[str]) -> list[str]:
    return [name for name in names if (files.folder / name).is_file()]
