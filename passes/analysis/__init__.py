"""What the passes and the verifier work out about a graph. Nothing here changes one."""
