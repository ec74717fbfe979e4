"""Long calls and faults against the real product. Run `python -m tests.soak`; pytest collects nothing here."""
