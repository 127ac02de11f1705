"""The language of a study's `formula`, `where` and `weights`.

A study's text is never run. `syntax.py` and `model_terms.py` parse it, and `compiler.py` turns it
into a tree of `Node`s, which a plan stores. `operations.py` has the only operations that such a
tree can name, and each of them reads one row alone. This package needs no torch.
"""
