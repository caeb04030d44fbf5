"""Spreading collections over a gang, and keeping their rows paired."""
