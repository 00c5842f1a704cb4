"""The daemon's part of prefill/decode: roles, leases, links and pulls. Workers move the bytes."""
