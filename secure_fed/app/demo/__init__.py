"""`secure-fed demo` compares methods on digits that come with installed packages."""
