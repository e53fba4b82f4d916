"""One step, the optimizer, checkpoints, and the loop, which yields events."""
