"""From the user's nn.Module to darknet's layers: trace it, lower it, and match it to a cfg."""
