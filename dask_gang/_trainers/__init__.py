"""What is particular to each trainer. No trainer is imported before its user has imported it."""
