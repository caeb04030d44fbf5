"""The part of gangs that runs in their owner's process."""
