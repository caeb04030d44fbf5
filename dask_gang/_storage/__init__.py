"""The one store of checkpoints, for trials and for runs. Its files live on the client."""
