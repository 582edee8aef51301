"""Making sense of finished runs."""
