"""The command line and the functions behind it: drafts, runs, sweeps, deployments and the demo."""
