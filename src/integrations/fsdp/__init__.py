"""The inside of torch's `fully_shard`, and patches that guard it against wrong answers.

A unit is a module that `fully_shard` was applied to. Each has one or more parameter groups, which gather, free and
reduce its parameters. A patch replaces methods on those instances, until the stack that it was given is closed.
"""
