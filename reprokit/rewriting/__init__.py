"""Cutting programs apart and exposing their inner values."""
