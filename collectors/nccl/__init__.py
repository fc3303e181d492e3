"""What the NCCL probe and NCCL's log tell of the ranks on this node."""
