"""The consoles of a node and of the standing coordinator: local pages, rendered on the server.

A console acts on the same store, through the same methods, as the commands do.
"""
