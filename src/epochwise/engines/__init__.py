"""All that epochwise assumes about Ignite and MONAI engines."""
