"""Shortcuts for the crop that follows the cached part. Each gives MONAI's own result, and can be removed alone."""
