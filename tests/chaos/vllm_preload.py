"""For ZYGOTE_PRELOAD, since a zygote does not know ChaosVllmBackend for what it is."""

from importlib import import_module

from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm import VllmBackend

VllmBackend.preload(Spec(backend="vllm", device="cpu"))
import_module("tests.integration.vllm_preload")
