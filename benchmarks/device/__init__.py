"""`make bench-device`: stepring against `vllm serve`, on a GPU or an NPU."""
