"""The built-in recipes, one module per detector family."""
