"""The audited choice of the smoother's bandwidths."""
