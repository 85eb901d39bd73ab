"""Wires the services into one process: a caller's own, or a server's."""
