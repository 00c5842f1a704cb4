"""The per-device process. Private: it may change in any release."""
