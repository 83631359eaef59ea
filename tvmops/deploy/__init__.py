"""Exports graphs as a library with a C header, which runs without Python and without TVM."""
