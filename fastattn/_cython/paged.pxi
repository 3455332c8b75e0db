# Describes keys and values that lie in pages.
