"""Spreading updates."""
