"""Carries reports and checkpoints from code on workers, through the scheduler, to their owner."""
