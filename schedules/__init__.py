"""Schedule templates: each matches a kind of kernel by its structure, and writes its loops."""
