"""The mathematics, written once in array-API operations. Start with `forward`."""
