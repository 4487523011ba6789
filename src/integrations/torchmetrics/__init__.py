"""The inside of torchmetrics' `Metric`. Nothing here imports that library."""
