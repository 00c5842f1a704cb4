class Broken(Exception):
    """stepring did not keep one of its promises."""
