"""The config schema, and loading YAML files and overrides."""
