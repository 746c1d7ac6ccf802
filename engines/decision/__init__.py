"""The verdict rule, with the score scale and the zones that it uses. It needs only NumPy."""
