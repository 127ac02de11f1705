"""A site's standing node: its inbox of proposals, its rules, and the supervisor of its runs."""
