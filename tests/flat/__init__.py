"""What both optimizers share."""
