"""The engine's benchmark. docs/performance.md gives its method and results."""
