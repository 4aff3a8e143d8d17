"""Inference given some of the cells of a row: `Query`, and the engines that answer it."""
