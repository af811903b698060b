"""The `distro-bootstrap` command: flags and terminal output only."""
