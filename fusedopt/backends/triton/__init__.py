"""The Triton engine. Only `support` may be imported where triton is not installed."""
