"""For an environment without peft: adapters, each with the model that peft merges it into."""

import shutil
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.daemon import ROOT, environment
from tests.executor.lora.support import ATTENTION, KINDS, Made, make_adapter
from tests.reference import Reference


def make_elsewhere(model, folder, reference=Reference):
    """One of each kind, made in the development environment. Of experts, they change none."""
    command = [ROOT / ".venv/bin/python", "-m", __name__, model, folder]
    subprocess.run(command, env=environment(PYTHONPATH=str(ROOT)), check=True, timeout=280)
    return {name: Made(folder / name, reference(folder / f"{name}-merged")) for name in KINDS}


def main(model, folder):
    base = Reference(model)
    for seed, (name, options) in enumerate(KINDS.items()):
        if hasattr(base.model.config, "num_experts_per_tok"):
            options = options | {"target_modules": ATTENTION, "exclude_modules": None}
        merged = make_adapter(base, folder / name, seed, **options).reference.model
        target = shutil.copytree(model, folder / f"{name}-merged")
        weights = load_file(model / "model.safetensors")
        changed = merged.merge_and_unload().state_dict()
        weights |= {name: changed[name] for name in weights if name.endswith("_proj.weight")}
        save_file(weights, target / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
