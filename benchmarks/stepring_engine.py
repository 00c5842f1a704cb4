"""The program that holds a checkout's daemon and scheduler: CHECKOUT MODEL [SETTINGS_JSON]."""

import json
import sys

from benchmarks.held import serve


def main(fd: str, checkout: str, model: str, given: str = "{}") -> None:
    sys.path.insert(0, checkout)
    # Only now, so that the scheduler and the helper that starts the daemon are the checkout's.
    from benchmarks.race import through_daemon
    from executor.cli.generate import STREAM_INTERVAL
    from executor.config.settings import Settings
    from tests.daemon import run_daemon

    settings = {"device": "cpu", "dtype": "float32"}
    if "speculate" in Settings.model_fields:  # greedy answers to noise loop, and would flatter it
        settings["speculate"] = "off"
    with run_daemon(model, **settings | json.loads(given)) as daemon:
        # As in `stepring generate`. The peers run in process, and do not stream at all.
        serve(fd, through_daemon(daemon.address, STREAM_INTERVAL))


if __name__ == "__main__":
    main(*sys.argv[1:])
