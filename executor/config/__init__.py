"""From flags, variables and files to checked settings, and from those to ranks and groups."""
