"""`infer`: many chains of Hamiltonian Monte Carlo, in the noise space of a guide."""
