"""The speakers that this package adds to the model, and the process that hosts one."""
