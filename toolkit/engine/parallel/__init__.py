"""How a task is spread over the ranks: as copies under DDP, or as shards under FSDP."""
