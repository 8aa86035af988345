"""What every op family shares. Private."""
