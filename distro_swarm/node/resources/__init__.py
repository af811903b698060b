"""What a run needs of a machine, and what this one has."""
