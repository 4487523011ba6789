"""Sharding weights with torch's `fully_shard`, and keeping the ranks in step while they are sharded."""
