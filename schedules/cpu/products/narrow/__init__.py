"""Products whose constant weights stay in few bits, and are unpacked in registers."""
