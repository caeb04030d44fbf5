"""The part of gangs that runs on the scheduler."""
