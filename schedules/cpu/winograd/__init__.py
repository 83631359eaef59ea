"""3x3 convolutions and their gradients with fewer multiplications."""
