"""`triptych convert` gives a trained model other mixers, and teaches it to answer as before."""
