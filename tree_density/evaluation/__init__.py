"""The evaluation of a factorisation: scores, ancestral draws and closed forms."""
