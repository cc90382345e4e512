"""CT geometry, projection and preprocessing."""
