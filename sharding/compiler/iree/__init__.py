"""Running IREE's compiler: its flags, its errors and the cache."""
