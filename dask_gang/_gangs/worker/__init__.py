"""The part of gangs that runs on their members."""
