"""Private: TorchServe's inference and management APIs."""
