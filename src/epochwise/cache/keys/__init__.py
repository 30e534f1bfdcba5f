"""What makes two records, or two transforms, the same."""
