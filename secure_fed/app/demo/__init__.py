"""`secure-fed demo`: three methods on digits that ship inside packages."""
