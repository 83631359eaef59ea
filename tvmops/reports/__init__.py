"""What tvmops tells people about a run or an installation: HTML pages, and the diagnosis."""
