"""The search for a config. The package is not named `tune`, because that name is the function's."""
