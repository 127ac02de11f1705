"""Quicker forms of the frozen pretrained encoders, for x86 CPUs. `fronts.py` chooses them."""
