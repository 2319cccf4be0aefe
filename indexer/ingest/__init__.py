"""Gets event batches into the index in order: sockets, sequence numbers, replay, snapshots."""
