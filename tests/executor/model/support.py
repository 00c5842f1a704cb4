import json
from types import SimpleNamespace


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def described(folder=None, **fields):
    """As much of a resolved model as its identity takes."""
    defaults = {"folder": folder, "eos_token_ids": (), "thinking": None, "config": {}}
    defaults["chat_template"] = ""
    return SimpleNamespace(**defaults | fields)
