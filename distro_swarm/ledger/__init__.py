"""Agreement: pure state machines with no I/O, no clock and no torch. docs/protocol.md states the rules."""
