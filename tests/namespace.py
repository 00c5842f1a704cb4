"""Runs part of a test in a network namespace, which touches no other network."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile

from tests import zygote
from tests.daemon import COMMAND, environment


class Answers(list):
    """Takes a Reference's place in there, which spares that process the import of transformers."""

    def assert_greedy(self, prompt, output):
        self.append((prompt, output))


def run_in_namespace(function, *paths, reference=None):
    """Calls it with the paths, and last with a reference if there is one. Loopback is up."""
    zygote.connect([*COMMAND, "serve"], environment()).close()
    # With a user namespace, anyone may make networks.
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __name__]
    with TemporaryFile("w+") as answers:
        command += [f"{function.__module__}:{function.__name__}"]
        command += [str(answers.fileno()) if reference else "", *paths]
        options = {"env": environment(), "pass_fds": [answers.fileno()]}
        subprocess.run(command, check=True, timeout=280, **options)
        if reference:
            answers.seek(0)
            given = json.load(answers)
            assert given
            for prompt, output in given:
                reference.assert_greedy(prompt, output)


def main(function, fd, *paths):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
    answers = Answers()
    pkgutil.resolve_name(function)(*map(Path, paths), *[answers] if fd else [])
    if fd:
        with os.fdopen(int(fd), "w") as file:
            json.dump(answers, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
