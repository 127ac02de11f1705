"""What a method runs on: its two base classes, a site's guarded rows, and checked broadcasts."""
