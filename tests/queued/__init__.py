"""A GPU double whose work is queued, and the tests that need one."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def search_path():
    """The PYTHONPATH with which a daemon has `--device cuda`, on the double."""
    folders = [ROOT / "tests/queued/site", ROOT, os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(each) for each in folders if each)
