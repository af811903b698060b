"""The `distro-peer` command: flags and terminal output only."""
