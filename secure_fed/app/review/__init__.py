"""The commands with which a reviewer checks a study before it runs, and its logs afterwards."""
