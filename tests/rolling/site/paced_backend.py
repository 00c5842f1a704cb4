"""The torch backend on a slower device. It lies apart, so that any release can import it."""

import time

from workers.backends.torch import TorchBackend

PASS_SECONDS = 0.03


class PacedBackend(TorchBackend):
    def forward(self, *arguments, **options):
        time.sleep(PASS_SECONDS)
        return super().forward(*arguments, **options)
