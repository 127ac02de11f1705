"""Read the files of earlier releases into today's types. No other code knows those formats."""
