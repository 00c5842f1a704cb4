"""What vLLM's own engine computes for a model: the reference where transformers is none.

It runs as a program, since an engine takes over its process.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests import zygote
from tests.daemon import environment
from tests.reference import Reference


class VllmReference(Reference):
    """Scores the given sequences, each in one pass, and no others."""

    def __init__(self, model_dir, sequences, tolerance, device="cpu", env=None, **options):
        self.tolerance, self._sequences = tolerance, sequences
        with tempfile.TemporaryDirectory() as folder:
            job = json.dumps([str(model_dir), sequences, options, folder])
            # The flags choose the zygote.
            command = [sys.executable, "-P", "-m", __name__, job, "--backend", "vllm"]
            process = zygote.Popen([*command, "--device", device], env=environment(**env or {}))
            assert process.wait(240) == 0
            self._logits = torch.load(Path(folder, "logits"))

    def logits(self, token_ids):
        pairs = zip(self._sequences, self._logits, strict=True)
        count = len(token_ids)
        return next(logits[:count] for each, logits in pairs if each[:count] == list(token_ids))


def main(model_dir, sequences, options, folder):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from vllm import LLM, SamplingParams
    from vllm.v1.executor import uniproc_executor

    # Its TCP store would listen on every interface.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"
    sizes = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 256}
    usual = {"enforce_eager": True, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    llm = LLM(model_dir, kv_cache_memory_bytes=1 << 22, **sizes, **usual, **options)
    [model], states = llm.apply_model(lambda model: model), []
    model.register_forward_hook(lambda _, __, output: states.append(output.clone()))
    logits = []
    for each in sequences:
        llm.generate({"prompt_token_ids": each}, SamplingParams(temperature=0, max_tokens=1))
        with torch.inference_mode():
            logits.append(model.compute_logits(states.pop()[: len(each)]).float())
    torch.save(logits, Path(folder, "logits"))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
