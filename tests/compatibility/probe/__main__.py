"""Prints as JSON the surface of the checkout on PYTHONPATH, whose daemon is running.

It is run as a folder, so that it imports nothing from another checkout's tests/.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import commands
import exports
import routes_and_metrics
import settings

import executor
import stepring

checkout, model, address, metrics_address = sys.argv[1:]
for package in executor, stepring:
    assert Path(package.__file__).is_relative_to(checkout), package.__file__

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    surface = {
        "flags": commands.flags(),
        "settings": settings.own(),
        "mindie": settings.mindie(),
        "exit_codes": commands.exit_codes(model, address),
        "metrics": routes_and_metrics.metrics(metrics_address),
        "routes": routes_and_metrics.routes(),
        "exports": exports.describe(Path(checkout)),
    }
print(json.dumps(surface))
