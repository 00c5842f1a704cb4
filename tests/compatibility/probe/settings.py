"""The keys and variables that `stepring check` takes, by what it reports for each."""

import json
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import commands
import mindie_files
from pydantic import BaseModel

# Every setting is tried with each of these, and with its own choices.
SAMPLES = [True, 0, 0.5, 1, 8, 256, 4096, 1000000, "unix:socket", "2,3", '{"a": 1}']
CHOICES = {"backend": ["torch", "vllm"]}
# These two are opened, so they get no other value.
PATHS = {"model": "/no/such/model", "rank_table": "ranks.json"}


def own():
    Path(PATHS["rank_table"]).write_text(json.dumps(mindie_files.RANK_TABLE))
    # By its name alone, since its module is private and may move.
    (settings,) = (each for each in BaseModel.__subclasses__() if each.__name__ == "Settings")
    schemas = settings.model_json_schema()["properties"]
    choices = {key: _choices(schema) for key, schema in schemas.items()} | CHOICES
    trials = [dict.fromkeys(schemas.keys() - PATHS, sample) for sample in SAMPLES]
    for row in zip_longest(*choices.values()):
        trials.append({key: value for key, value in zip(choices, row, strict=True) if value})

    taken, not_as_variable = defaultdict(list), set()
    for trial in [*trials, PATHS]:
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in trial.items())
        Path("trial.toml").write_text("".join(lines))
        from_file = _values(_check(STEPRING_CONFIG="trial.toml"))
        from_variables = _values(_check(**{_variable(key): str(trial[key]) for key in trial}))
        for key in trial.keys() & from_file.keys():
            taken[key].append(json.dumps(trial[key]))
            if from_variables.get(key) != from_file[key]:
                not_as_variable.add(key)

    items = {"(the file)": [f"requires {key}" for key in schemas if "default" not in schemas[key]]}
    for key in filter(taken.get, schemas):
        items[key] = [] if key in not_as_variable else [_variable(key)]
        items[key] += [f"default {json.dumps(schemas[key].get('default'))}"]
        items[key] += [f"takes {each}" for each in taken[key]]
    return items


def mindie():
    """Each key that is read, and the settings that each sample file comes to."""
    keys, outcomes = {}, {}
    Path("ranks.json").write_text(json.dumps(mindie_files.RANK_TABLE))
    for case, (content, variables) in mindie_files.CASES.items():
        Path("mindie.json").write_text(json.dumps(content))
        report = _check("--config", "mindie.json", **variables)
        for file in report["files"]:
            keys |= {f"{file['kind']}: {key}": ["read"] for key in file["used"]}
        for key, value in _values(report).items():
            outcomes[f"{case}: {key}"] = [json.dumps(value).replace(str(Path.cwd()), ".")]
    return dict(sorted(keys.items())) | outcomes


def _check(*arguments, **variables):
    commands.run(["check", "--json", *arguments], **variables)
    output = commands.OUTPUT.read_text()
    assert output, Path("errors").read_text()
    return json.loads(output)


def _values(report):
    return {key: each["value"] for key, each in report["settings"].items()}


def _choices(schema):
    return [each for option in schema.get("anyOf", [schema]) for each in option.get("enum", ())]


def _variable(key):
    return f"STEPRING_{key.upper()}"
