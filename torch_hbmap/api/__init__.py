"""The entry points, which validate the input and connect the components."""
