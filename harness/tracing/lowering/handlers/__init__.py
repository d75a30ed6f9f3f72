"""How each of torch's operations becomes nodes. `lower.py` lists them, and says how to add one."""
