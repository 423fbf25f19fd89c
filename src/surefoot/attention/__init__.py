"""Paged attention: the public calls, their checks, and the backends behind them."""
