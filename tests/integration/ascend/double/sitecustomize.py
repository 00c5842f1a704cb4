"""With this folder on PYTHONPATH, a daemon's workers find a machine that has a driver and CANN."""

import sys

if {"workers.forkserver", "workers.doctor"} & set(sys.orig_argv):
    from workers.platform.ascend import devices, software

    devices.problems = lambda device_ids: []
    software.problems = lambda with_vllm: []
