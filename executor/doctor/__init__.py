"""Whether a machine is fit for a daemon. It needs no model, and connects to nothing."""
