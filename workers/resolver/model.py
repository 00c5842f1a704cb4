"""All that the daemon, the workers and the clients are told of a model's files."""

import json
from pathlib import Path

from stepring.v1.worker_pb2 import Failure, Resolve, ResolvedModel
from workers.errors import WorkerError
from workers.resolver import config, generation, tokenizer, vocabulary
from workers.resolver.files import readable
from workers.resolver.thinking import find_thinking


def resolve(call: Resolve) -> ResolvedModel:
    try:
        with readable(Path(call.model_dir)) as files:
            loaded = config.load(files, call)
            settings = generation.load(files)
            model = ResolvedModel(
                config=json.dumps(config.flatten(loaded), sort_keys=True, default=str),
                length_limit=config.length_limit(loaded),
                eos_token_ids=generation.end_tokens(files, loaded, settings, call),
            )
            try:
                found = tokenizer.load(files, loaded, call)
            except tokenizer.NoTokenizerError as why:
                found, model.no_tokenizer = None, str(why)
            else:
                model.tokenizer.CopyFrom(tokenizer.describe(found, files))
                model.tokenizer.defaults.CopyFrom(generation.defaults(settings, model.notes))
                model.eos_token_ids.extend(generation.token_ids(found.eos_token_id))
                model.tokenizer_length = tokenizer.length_limit(found)
            size = loaded.get_text_config().vocab_size
            model.vocabulary.CopyFrom(vocabulary.describe(found, size, model.eos_token_ids))
            if thinking := find_thinking(found, call, size):
                model.thinking.CopyFrom(thinking)
            return model
    except WorkerError as error:
        return ResolvedModel(failure=Failure(kind=error.kind, message=str(error)))
