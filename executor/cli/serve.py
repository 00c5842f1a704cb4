import argparse
import gc
from collections.abc import Sequence

from executor.process.launch import fork_server_head_start


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    with fork_server_head_start():
        gc.disable()  # imports make little garbage, and no later collection need scan them
        import uvloop

        from executor.cli.flags import parse_flags, settings_from
        from executor.daemon import serve
        from executor.logs import logging_to_stderr

        gc.freeze()
        gc.enable()
        settings = settings_from(parse_flags(parser, arguments))
        with logging_to_stderr(settings.log_format, settings.log_level):
            return uvloop.run(serve(settings))
