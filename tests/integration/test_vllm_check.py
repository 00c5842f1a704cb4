"""What `check` and `serve` say of a model on a hub, before they ask for any of its weights."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.daemon import cli, run_daemon
from tests.executor.test_startup import hub
from tests.integration.image_support import tiny_qwen3_vl
from tests.integration.quantized_support import SIZES, assert_as_vllm, generate_through_a_kill
from tests.integration.test_vllm_model_files import answer_as_hub
from tests.quantized import CONFIGS, quantize

VLLM = "--backend", "vllm", "--device", "cpu"
HYBRID = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
SPARSE = {"model_type": "deepseek_v32", "kv_lora_rank": 512, "index_topk": 2048}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
# For each case: what differs in config.json, the flags, and a part of the refusal.
REFUSED = {
    "unknown": (
        {"architectures": ["NewForCausalLM"]},
        "",
        "know the architecture 'NewForCausalLM'",
    ),
    "unknown type": ({"model_type": "new"}, "", "knows the model type new"),
    "classifier": ({"architectures": ["LlamaForSequenceClassification"]}, "", "a pooling model"),
    "embedder": ({"model_type": "bert", "architectures": ["BertModel"]}, "", "a pooling model"),
    "encoder": (T5, "", "an encoder-decoder model"),
    "stages": ({"architectures": ["IQuestLoopCoderForCausalLM"]}, "--pp 2", "pipeline stages"),
    "latent": (SPARSE, "", "no latent or sparse attention"),
    "hybrid": (HYBRID, "--swap-gib 1", "cannot run with --swap-gib"),
    "hybrid stages": (HYBRID, "--pp 2", "stage 0 would have no layer of full attention"),
    "heads": ({"head_dim": 48}, "", "heads of size 48"),
    "width": ({"intermediate_size": 191}, "--tp 2", "mlp.gate_up_proj evenly for --tp 2"),
    "size": ({"intermediate_size": 2**32}, "", "the weights need 12288.00 GiB"),
    "groups": ({"quantization_config": CONFIGS["w4a8"]}, "--tp 4", "--tp 4 splits it: .* 48"),
    "dtype": ({"quantization_config": CONFIGS["gptq"]}, "--dtype float32", "Use --dtype bfloat16"),
    "fp8": (
        {},
        '--backend-options {"quantization":"fp8"} --dtype float16',
        "no kernel dynamic_scaled_fp8_quant",
    ),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A hub that has `served.files` under any name, and notes what it is asked for."""

    def answer(request):
        served.asked.append(request.path)
        answer_as_hub(request, served.files)

    def offer(folder):
        served.files, served.asked = {file.name: file.read_bytes() for file in folder.iterdir()}, []
        shutil.rmtree(home / "hub", ignore_errors=True)

    home = tmp_path_factory.mktemp("home")
    with hub(answer) as endpoint:
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}
        yield (served := SimpleNamespace(env=env, offer=offer))


def weights_asked_for(served):
    assert any(path.endswith("config.json") for path in served.asked)
    return [path for path in served.asked if path.endswith(".safetensors")]


def check(served, model, *flags):
    checked = cli("check", "--model", model, "--json", *VLLM, *flags, env=served.env)
    report = json.loads(checked.stdout)
    assert checked.returncode == (78 if report["problems"] else 0)
    return report


def without_weights(folder, **config):
    (folder / "model.safetensors").unlink()
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | config))
    return folder


@pytest.mark.parametrize("case", REFUSED)
def test_check_says_why_without_weights(served, tmp_path, case):
    config, flags, why = REFUSED[case]
    folder = without_weights(tiny_checkpoint(tmp_path, "llama"), **config)
    problems = check(served, folder, *flags.split())["problems"]
    assert any(re.search(why, problem) for problem in problems), problems


def test_check_tries_an_image_models_processor(served, tmp_path):
    folder = without_weights(tiny_qwen3_vl(tmp_path))
    assert check(served, folder)["problems"] == []
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Unheard"}')
    assert "refused by the model's processor" in check(served, folder)["problems"][0]
    assert check(served, folder, "--max-images", 0)["problems"] == []


def test_a_kernel_that_this_processor_lacks_is_named(served, tiny_llama, tmp_path):
    served.offer(quantize(tiny_llama, tmp_path / "model", "gptq"))
    problems = check(served, "a/gptq")["problems"]
    named = ["cpu_gemm_wna16 needs AVX-512" in problem for problem in problems]
    assert named == ([] if torch.cpu._is_avx512_supported() else [True])
    assert not weights_asked_for(served)


def test_a_download_that_broke_off_is_not_held_against_a_model(served, tiny_llama, tmp_path):
    """Its one shard has a q_proj without the k_proj, as if only the first were quantized."""
    folder = quantize(tiny_llama, tmp_path / "model", "gptq")
    tensors = load_file(folder / "model.safetensors")
    first = {name: each for name, each in tensors.items() if "q_proj" in name}
    save_file(first, without_weights(folder) / "1.safetensors")
    places = {name: f"{1 if name in first else 2}.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    problems = check(served, folder)["problems"]
    named = ["cpu_gemm_wna16 needs AVX-512" in it for it in problems if "2.safetensors" not in it]
    assert named == ([] if torch.cpu._is_avx512_supported() else [True]), problems


def test_serve_asks_for_weights_only_if_they_will_run(served, tiny_llama, tmp_path):
    served.offer(quantize(tiny_llama, tmp_path / "model", "w4a8"))
    settings = {"backend": "vllm", "device": "cpu", "env": served.env, **SIZES}
    with run_daemon("a/w4a8", tp=4, wait=False, **settings) as daemon:
        assert daemon.exit_code() == 78
        assert "--tp 4 splits it" in daemon.errors[0]
    assert not weights_asked_for(served)
    with run_daemon("a/w4a8", **settings) as daemon:
        outputs = generate_through_a_kill(daemon)
        assert not daemon.client.status().workers[0].not_kept
    assert weights_asked_for(served)
    assert_as_vllm(tmp_path / "model", outputs, dtype="float32", env=served.env)
