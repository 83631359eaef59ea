"""The functions of floats as polynomials, which vectorise where libm's calls cannot."""
