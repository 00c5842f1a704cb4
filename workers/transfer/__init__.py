"""A rank's part of prefill/decode. It moves KV on threads of its own, while its steps go on."""
