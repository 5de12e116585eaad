"""Drop-in replacements for other libraries' optimizers. Importing this package imports none."""
