"""The store, the snapshot, and the types that every subject shares."""
