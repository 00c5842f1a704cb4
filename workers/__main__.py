"""`python -m workers`: one worker, without the fork server."""

import sys

from workers.main import main

main(sys.argv[1:])
