"""Finding a checkpoint, and reading its configuration and tensors in any of the published formats."""
