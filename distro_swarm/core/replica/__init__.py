"""What a node trains, applies, publishes, checkpoints and fetches next."""
