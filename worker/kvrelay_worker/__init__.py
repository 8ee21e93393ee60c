"""What both tiers are made of."""
