"""From recipes to a folder of results."""
