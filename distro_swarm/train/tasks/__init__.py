"""What can be trained: each module joins a kind of model to its batches and its loss."""
