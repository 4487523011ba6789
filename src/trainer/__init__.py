"""The Trainer, the classes that users subclass, and all that runs a loop."""
