"""What differs between kinds of device, from the passes to loading the code."""
