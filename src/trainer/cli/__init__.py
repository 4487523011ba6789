"""`LightningCLI`: a command line and YAML configs for a module, its data and the Trainer."""
