"""The rewrites that prepare a graph for Inductor on any device, and what they share."""
