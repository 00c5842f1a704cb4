"""Child processes: starting them, reading their output, and always reaping them."""
