"""The only code that knows an earlier format. It reads stored files, and hands on today's types."""
