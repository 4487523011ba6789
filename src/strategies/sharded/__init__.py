"""What the strategies that shard parameters share."""
