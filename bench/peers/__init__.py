"""Programs that Edge is compared with. Most run in a peer's own environment, so none imports Edge."""
