"""The network: pure protocol state machines, and the transport that carries their messages."""
