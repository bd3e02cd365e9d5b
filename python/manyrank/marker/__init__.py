"""Makes the body of a marked test behave in the ranks as it would in pytest's own process."""
