"""Secure aggregation, as state machines that open no socket and store nothing.

Read the modules in this order:

1. `messages` defines every message, and `wire` signs and encodes it.
2. `transitions` says which message is due in which phase, for the three forms of a sum.
3. `site_sum` has the rules that a site enforces, and `coordinator_sum` the other side.
4. `masked` and `ckks` protect the uploads.
5. `site_driver` and `coordinator_driver` run one sum after another. Studies, the library and
   `secure_sum` all go through these two.
"""
