"""One module for each language: from a source and its options to a Signature and a Recipe."""
