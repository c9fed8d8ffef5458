"""The cache, devices, threads, files, errors and text formatting."""
