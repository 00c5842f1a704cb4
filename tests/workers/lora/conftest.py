from tests.executor.lora.conftest import base, made, model  # noqa: F401
