"""Sockets: the two libp2p stacks, connections and discovery."""
