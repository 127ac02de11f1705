"""One reader for each format of table. Each gives a header, and every cell as text."""
