"""With this folder on PYTHONPATH, a daemon's workers find the doubled GPU."""

import sys

if "workers.forkserver" in sys.orig_argv:
    from workers.platform import process

    prepare = process.prepare

    def prepare_and_install(parent_pid):
        """Only now may torch be imported."""
        prepare(parent_pid)
        from tests.queued.worker import install

        install()

    process.prepare = prepare_and_install
