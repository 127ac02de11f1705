"""What users touch: the command line, study drafts, reports and the demo."""
