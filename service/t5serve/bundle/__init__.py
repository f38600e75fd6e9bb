"""A bundle: the folder that an export writes and a server opens, and the cache that holds them."""
