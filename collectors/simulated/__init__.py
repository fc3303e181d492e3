"""Sources of simulated data, for the demo, tests and benchmarks. `Hello.simulated` names them."""
