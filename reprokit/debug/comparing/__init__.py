"""Comparing two programs, or one on two backends, tensor by tensor."""
