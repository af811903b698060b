"""A node's home folder: identity, log, content-addressed blobs and checkpoints."""
