"""GMLN-BTS. Equation numbers are those of its paper."""
