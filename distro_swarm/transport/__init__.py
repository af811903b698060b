"""Sockets: the two libp2p stacks, connections, discovery and bandwidth caps."""
