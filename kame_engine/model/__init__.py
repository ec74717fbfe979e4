"""Mimi and the language model. Weights live in these classes; what a call remembers is passed in, by slot."""
