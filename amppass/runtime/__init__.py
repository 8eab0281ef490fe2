"""The callable step and its state."""
