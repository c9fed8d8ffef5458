"""The audit pipeline: plan -> features and matches -> evidence."""
