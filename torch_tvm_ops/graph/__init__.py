"""Tensors defined element by element: the form in which TIR and Relax are fused and differentiated."""
