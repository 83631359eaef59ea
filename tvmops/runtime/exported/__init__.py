"""The C runtime inside an exported library, and what reads and runs such a library from Python."""
