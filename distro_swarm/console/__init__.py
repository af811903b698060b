"""What the two commands share: flags, error handling and terminal output."""
