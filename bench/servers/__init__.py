"""How each server is installed, configured and started."""
