"""Pure functions from measurements to check results. Nothing here calls a device."""
