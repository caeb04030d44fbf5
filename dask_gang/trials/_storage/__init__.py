"""The files of an experiment, which docs/journal.md describes. They live on the client."""
