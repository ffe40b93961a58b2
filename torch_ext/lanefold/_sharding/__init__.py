"""Folds along a dim that is sharded across ranks: each folds its shard, and they swap states."""
