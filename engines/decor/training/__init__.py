"""Training a decor model on the appliance, without torch."""
