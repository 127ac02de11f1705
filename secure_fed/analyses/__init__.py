"""The built-in analyses of tables: `statistics`, `glm` and `cox`.

Each folder declares an `Analysis`, says what a site's rows add to the sums, and has a solver for
the totals. `solver.py` has the solvers' base class, and `inference/` holds their shared code.
"""
