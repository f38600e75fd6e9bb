"""`t5serve check`: prove that a host gives the right numbers, with no torch."""
