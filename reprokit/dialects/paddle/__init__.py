"""Paddle's PIR: printed text and saved models, and rules for its ops. None of it needs Paddle."""
