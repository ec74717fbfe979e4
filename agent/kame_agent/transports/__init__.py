"""Ways in. A transport moves audio and events, and knows nothing of models."""
