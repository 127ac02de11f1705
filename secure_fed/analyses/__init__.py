"""The built-in analyses of tables: `statistics`, `glm` and `cox`.

Each folder declares an `Analysis`, says what a site's rows add to the sums, and has a solver for
the totals. `solver.py` runs any solver, and `inference/` holds what they share.
"""
