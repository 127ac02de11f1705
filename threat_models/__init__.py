"""Adversaries as experiments, in simulation, each with an undefended control that must succeed."""
