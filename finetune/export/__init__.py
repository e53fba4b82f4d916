"""A trained adapter in the formats of other programs."""
