"""What the ops on pools share: layouts, routing and index checks."""
