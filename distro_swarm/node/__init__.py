"""Joins the layers into a node: a pure core, and the shell that gives it sockets, a clock and a model."""
