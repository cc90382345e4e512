"""The transforms Ψ that priors act on."""
