"""A master or a slave, put together from the packages below."""
