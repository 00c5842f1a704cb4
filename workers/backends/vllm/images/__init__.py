"""Images: from files to the embeddings of a pass. Only `checks` can do without vLLM."""
