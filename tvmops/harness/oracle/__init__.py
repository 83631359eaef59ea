"""What a result must be, and how far it may be from that."""
