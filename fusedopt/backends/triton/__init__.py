"""The Triton back end. Only `support` may be imported where triton is not installed."""
