"""Where and how a model computes: its memory, and the size of its batches."""
