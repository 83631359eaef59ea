"""What runs inside a bundle. It needs only NumPy, and PyTorch for the peers.

`manifest.json` lists jobs. A job has cases, which are inputs and what must come of them, and
candidates, which are libraries. Results are JSON Lines: a header, then one line for each step.
"""

FORMAT = 1
LIBRARIES = "libraries.tar.xz"
"""Inside the payload."""
