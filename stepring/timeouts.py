"""The clients' default deadlines, in seconds."""

CALL_TIMEOUT = 10.0
# Longer than the daemon's default step timeout, so that its more useful error comes first.
STEP_TIMEOUT = 600.0
GRAMMAR_TIMEOUT = 120.0  # it may wait behind others
IMAGES_TIMEOUT = 300.0  # so may these
RECOVER_TIMEOUT = 3600.0
DRAIN_SECONDS = 600.0  # for running requests, before an update of the weights
PROFILE_TIMEOUT = 3600.0
RETRY_SECONDS = 0.05
