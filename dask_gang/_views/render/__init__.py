"""Tables and pictures, as text and as markup. Nothing here does any I/O with the cluster."""
