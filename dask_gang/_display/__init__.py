"""Draws tables as text and as HTML, and keeps them up to date. It knows nothing of the features."""
