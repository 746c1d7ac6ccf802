"""Detection metrics, threshold selection and evaluation on simulated sheets."""
