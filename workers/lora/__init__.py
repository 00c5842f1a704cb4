"""LoRA adapters in a worker: reading peft's files, and keeping what is loaded."""
