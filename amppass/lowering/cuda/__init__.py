"""The rewrites that serve an NVIDIA GPU alone."""
