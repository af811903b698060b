"""What leaves a run: model folders, and scores measured on them."""
