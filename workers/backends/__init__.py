"""What runs a model: the Backend interface, and its implementations on torch and on vLLM."""
