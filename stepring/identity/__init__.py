"""A model's identity: all that decides its tokens, as named parts and as one hash of them."""
