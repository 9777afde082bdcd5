"""How good a converted model is, and how sure that figure is."""
