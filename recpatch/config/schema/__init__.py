"""The config's sections, as pydantic models."""
