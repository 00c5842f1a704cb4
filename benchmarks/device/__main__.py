"""Says which package is missing, before an import of it could fail less clearly."""

import sys
from importlib.util import find_spec

INSTALL = "pip install --editable '.[gateway]'"
NEEDED = {
    "vllm": "vLLM 0.23; set PYTHON to the Python of an environment that has it",
    "grpc_health": f"stepring's dependencies; run {INSTALL}",
    "shm._ring": f"stepring's compiled parts; run {INSTALL}",
}

if __name__ == "__main__":
    for module, what in NEEDED.items():
        if not find_spec(module):
            sys.exit(f"bench-device: {sys.executable} lacks {what}")
    from benchmarks.device.command import main

    sys.exit(main())
