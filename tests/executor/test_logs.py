import json
import subprocess
import sys

FORGOTTEN_ERROR = """
import asyncio
from executor.logs import logging_to_stderr

async def forget():
    asyncio.Future().set_exception(ValueError("100% of %s"))

with logging_to_stderr("json"):
    asyncio.run(forget())
"""


def test_what_a_library_logs_is_one_record_like_the_others():
    done = subprocess.run([sys.executable, "-c", FORGOTTEN_ERROR], capture_output=True, timeout=60)
    [record] = map(json.loads, done.stderr.splitlines())
    assert (record["level"], record["library"]) == ("error", "asyncio")
    assert record["event"].endswith("ValueError: 100% of %s")
