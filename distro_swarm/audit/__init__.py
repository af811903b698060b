"""Spot checks of other peers' updates. docs/security.md says what they catch, and what they do not."""
