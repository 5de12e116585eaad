"""Other libraries' interfaces. Importing this imports none of those libraries."""
