"""From the files that people have to hashed shards, and from shards to samples."""
