"""The base classes of a method, its guarded access to a site's rows, and checked broadcasts."""
