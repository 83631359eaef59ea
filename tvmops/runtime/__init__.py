"""Runs compiled programs on arrays. It never imports the compiler."""
