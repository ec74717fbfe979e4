"""The batched speech engine. Importing the package loads neither torch nor a model."""
