"""A model as the daemon gets it from its fork server, but worked out in this process."""

import json
from pathlib import Path

from executor.config.load import load_settings
from executor.model.config import make_model, resolve_call
from workers.resolver.model import resolve


def read_model(folder, **flags):
    settings = load_settings({"model": str(folder), **flags}, {})
    return make_model(settings, Path(folder), resolve(resolve_call(settings, folder)))


def model_fields(folder):
    """Those of a Spec."""
    config = read_model(folder, max_model_len=2).config
    return {"model_dir": str(folder), "model_config": json.dumps(config)}
