"""The flags of each command, and its exit codes."""

import argparse
import multiprocessing
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from executor.cli import main

TIMEOUT = 60
OUTPUT = Path("output")
CLIENT_VARIABLES = [
    f"STEPRING_{name}" for name in ("TARGET", "API_KEY", "TLS_CERT", "TLS_KEY", "TLS_CA")
]


class Caught(Exception):
    pass


def flags():
    top = _parser()
    (commands,) = (action.choices for action in top._actions if action.choices)
    items = _describe("stepring", top, top)
    for name in commands:
        plain = _parser(name)
        with mock.patch.dict(os.environ, {each: f"${each}" for each in CLIENT_VARIABLES}):
            items |= _describe(name, plain, _parser(name))
    return items


def _parser(*command):
    """Runs the command up to where it would parse its arguments."""

    def catching(method):
        def parse(parser, *arguments, **options):
            # The parser that only chooses the command has the same name, and nothing but --help.
            if parser.prog.split()[1:] == list(command) and len(parser._actions) > 1:
                raise Caught(parser)
            return method(parser, *arguments, **options)

        return parse

    names = "parse_known_args", "parse_known_intermixed_args"
    methods = {name: catching(getattr(argparse.ArgumentParser, name)) for name in names}
    with mock.patch.multiple(argparse.ArgumentParser, **methods):
        try:
            main(list(command))
        except Caught as caught:
            return caught.args[0]
    raise AssertionError(f"{command} parsed no arguments")


def _describe(command, parser, with_variables):
    items, position = {command: []}, 0
    for action, twin in zip(parser._actions, with_variables._actions, strict=True):
        if isinstance(action, argparse._HelpAction):
            continue
        position += not action.option_strings
        name, *aliases = action.option_strings or [f"argument {position}"]
        traits = [{0: "no value", None: "one value"}.get(action.nargs, f"nargs {action.nargs}")]
        traits += [f"also {each}" for each in aliases]
        traits += [f"choice {each}" for each in action.choices or ()]
        if isinstance(action, argparse._AppendAction):
            traits.append("repeatable")
        if action.nargs != 0 and action.default not in (None, argparse.SUPPRESS, []):
            traits.append(f"default {action.default!r}")
        if twin.default != action.default:
            traits.append(f"default {twin.default}")
        items[f"{command} {name}"] = traits
        if action.required and action.nargs != "*":
            items[command].append(f"requires {name}")
    return items


@contextmanager
def started(arguments, **variables):
    """A fork of this process, which has done the imports and has made no gRPC call."""

    def command():
        os.environ.update(variables)
        with OUTPUT.open("w") as output, Path("errors").open("w") as errors:
            os.dup2(output.fileno(), 1)
            os.dup2(errors.fileno(), 2)
        sys.exit(main(arguments))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join(TIMEOUT)


def run(arguments, **variables):
    """Gives the exit code, and leaves what it printed in OUTPUT."""
    with started(arguments, **variables) as process:
        process.join(TIMEOUT)
        return process.exitcode


def exit_codes(model, address):
    Path("bad.jsonl").write_text('{"prompt_token_ids": [999999]}\n')
    cases = {
        "--version": "--version",
        "no command": "",
        "an unknown command": "nonesuch",
        "serve, an unknown flag": f"serve --model {model} --nonesuch",
        "serve, a wrong value": f"serve --model {model} --tp 0",
        "serve, a missing model": "serve --model /no/such/model --listen unix:socket",
        "serve, an address in use": f"serve --model {model} --listen {address}",
        "check, a problem": "check --tp 0",
        "check, no problem": "check --config good.json",
        "gateway, a config error": "gateway --api-key=",
        "health, ready": "health",
        "health, live": "health --live",
        "health, deep": "health --deep",
        "health, an unknown flag": "health --nonesuch",
        "health, unreachable": "health --target unix:nobody",
        "status": "status",
        "status, unreachable": "status --target unix:nobody",
        "generate": "generate --max-tokens 2 hello",
        "generate, an input fails": "generate --input bad.jsonl",
        "lora, list": "lora list",
        "lora, refused": "lora load name /no/such/adapter",
        "link, list": "link list",
        "link, refused": "link add unix:nobody",
        "role": "role",
        "role, unreachable": "role decode --target unix:nobody",
        "profile, refused": "profile start",
        "recover, refused": "recover reinit",
        "recover, pause": "recover pause",
        "health, not ready": "health",
    }
    # A MindIE file may name weights that are elsewhere, so no worker is started to check them.
    model_config = '{"ModelConfig": [{"modelWeightPath": "/elsewhere", "worldSize": 1}]}'
    Path("good.json").write_text(f'{{"BackendConfig": {{"ModelDeployConfig": {model_config}}}}}')
    codes = {"gateway, on SIGTERM": _stop_a_gateway()}
    codes |= {name: run(line.split(), STEPRING_TARGET=address) for name, line in cases.items()}
    return {name: [f"exits {code}"] for name, code in codes.items()}


def _stop_a_gateway():
    log, deadline = Path("errors"), time.monotonic() + TIMEOUT
    log.write_text("")
    with started(["gateway", "--listen", "unix:gateway", "--target", "unix:nobody"]) as process:
        while "listening on" not in log.read_text() and process.is_alive():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)
        process.terminate()
        process.join(TIMEOUT)
        return process.exitcode
