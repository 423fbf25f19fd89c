"""Mixture of experts: routing, and the experts' products on the linear layers' pipelines."""
