"""The batches and the loss of each trained model."""
