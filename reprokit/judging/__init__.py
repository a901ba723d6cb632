"""Deciding whether outputs are right: comparing values, and measuring rounding noise."""
