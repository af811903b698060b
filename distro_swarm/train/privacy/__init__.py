"""Differential privacy for a peer's own data. docs/privacy.md says what it promises."""
