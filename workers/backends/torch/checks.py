"""What can be known of a spec without loading, and the defaults that this backend gives it."""

import json

import torch

from stepring.v1.worker_pb2 import Findings
from workers.backends.torch.config import model_config
from workers.backends.torch.shard import unsplittable
from workers.errors import ConfigError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DEFAULT_MAX_LORAS = 4  # unused slots cost this backend nothing


def check(findings: Findings) -> None:
    spec, problems = findings.spec, findings.problems
    if not spec.HasField("max_loras"):
        spec.max_loras = DEFAULT_MAX_LORAS
    if spec.pp > 1:
        problems.append(
            f"the torch backend has no pipeline parallelism, so it cannot run --pp {spec.pp}. "
            "Use --backend vllm, or --pp 1"
        )
    options = json.loads(spec.backend_options or "{}")
    if not isinstance(eager := options.pop("enforce_eager", False), bool):
        problems.append(
            f"enforce_eager in --backend-options must be true or false, not {json.dumps(eager)}"
        )
    options.pop("trust_remote_code", None)  # for the config and the tokenizer, which are resolved
    if options:
        problems.append(
            f"the torch backend takes only enforce_eager and trust_remote_code, and got "
            f"{spec.backend_options}. Remove the rest from --backend-options"
        )
    try:
        config = model_config(spec)
    except ConfigError as error:
        problems.append(str(error))
        stored = None
    else:
        problems.extend(unsplittable(config, spec))
        stored = config.dtype
    spec.dtype = spec.dtype or (stored if stored and spec.device != "cpu" else "float32")
    if spec.dtype not in DTYPES:
        problems.append(
            f"the torch backend does not support the dtype {spec.dtype}. "
            f"Set --dtype to one of {', '.join(DTYPES)}"
        )
