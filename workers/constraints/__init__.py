"""What a sequence's next token may be. It follows from the tokens, so no state is handed over."""
