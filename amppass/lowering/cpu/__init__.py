"""The rewrites that serve a CPU alone."""
