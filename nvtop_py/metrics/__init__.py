"""The one formula of each figure, as pure functions over the store's arrays."""
