import argparse
from collections.abc import Sequence

import uvloop

from executor.cli.flags import parse_flags, settings_from
from executor.daemon import serve
from executor.logs import logging_to_stderr


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    settings = settings_from(parse_flags(parser, arguments))
    with logging_to_stderr(settings.log_format):
        return uvloop.run(serve(settings))
