"""The daemon's part of prefill/decode: roles, links and pulls. Workers move the bytes."""
