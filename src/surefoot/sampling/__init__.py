"""Token sampling: the public calls, their checks, and the backends behind them."""
